---
- name: Run the role plan first, unless it has run
  ansible.builtin.import_role:
    name: flodl.cluster.plan
    allow_duplicates: false

- name: Wait
  ansible.builtin.import_role: {name: flodl.cluster.verdict, tasks_from: steps}

- name: Judge
  ansible.builtin.import_tasks: judge.yml
