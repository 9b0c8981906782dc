---
- name: Run the role probe first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.probe
    allow_duplicates: false
    rolespec_validate: false # which would cost every host a task

- name: Plan
  ansible.builtin.import_tasks: steps.yml
