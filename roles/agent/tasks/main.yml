---
- name: Run the role runtime first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.runtime
    allow_duplicates: false

- name: Run the role weights first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.weights
    allow_duplicates: false

- name: Stage
  ansible.builtin.import_tasks: stage.yml

- name: Switch
  ansible.builtin.import_tasks: switch.yml
