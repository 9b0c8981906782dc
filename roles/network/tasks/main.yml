---
- name: Run the role cluster first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.cluster
    allow_duplicates: false

- name: Join the private network
  ansible.builtin.import_tasks: steps.yml
