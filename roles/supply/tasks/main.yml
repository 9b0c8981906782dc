---
- name: Run the role plan first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.plan
    allow_duplicates: false

- name: Supply the hosts
  ansible.builtin.import_tasks: steps.yml
