---
- name: Note the file's hosts on the roster
  flodl.cluster.roster:
    step: follow
    force: "{{ flodl_force | default(omit) }}"
    forget: "{{ flodl_forget | default(omit) }}"
  register: flodl_roster
  run_once: true # noqa: run-once[task]
