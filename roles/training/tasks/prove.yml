---
- name: Pass over a cluster whose first probe still holds
  ansible.builtin.meta: end_role
  when: not flodl_agenda.probes_again or ansible_check_mode

- name: Probe again, with nothing left to excuse
  ansible.builtin.include_role:
    name: flodl.cluster.probe
    rolespec_validate: false # which would cost every host a task
  vars:
    flodl_probe_before_deploy: false
