---
- name: Run the role supply first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.supply
    allow_duplicates: false

- name: Provide the weights
  ansible.builtin.import_tasks: steps.yml
