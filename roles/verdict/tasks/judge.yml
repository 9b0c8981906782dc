---
- name: Retire the hosts that left the file
  ansible.builtin.import_role: {name: flodl.cluster.roster, tasks_from: retire}

- name: Give the verdict
  flodl.cluster.verdict:
  run_once: true # noqa: run-once[task]
