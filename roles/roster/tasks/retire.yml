---
- name: Retire the hosts that left the file
  flodl.cluster.roster:
    step: retire
    force: "{{ flodl_force | default(omit) }}"
    forget: "{{ flodl_forget | default(omit) }}"
  register: flodl_retired
  when: flodl_roster.due | default(false)
  run_once: true # noqa: run-once[task]
