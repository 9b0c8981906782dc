---
- name: Run the role plan first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.plan
    allow_duplicates: false

- name: Wait, and judge
  ansible.builtin.import_tasks: steps.yml
