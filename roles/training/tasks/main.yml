---
- name: Run the role supply first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.supply
    allow_duplicates: false

- name: Prepare for training
  ansible.builtin.import_tasks: steps.yml

- name: Prove it
  ansible.builtin.import_tasks: prove.yml
