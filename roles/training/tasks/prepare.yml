---
# A choice of libtorch that cannot work is refused here, before any host has changed.
- name: Check the choice of libtorch
  flodl.cluster.libtorch:
    variant: "{{ flodl_libtorch_variant | default(omit) }}"
  check_mode: true
  diff: false
  changed_when: false
  when: flodl_plan.workload != 'torch'

- name: Install what the job needs
  ansible.builtin.include_role:
    name: "flodl.cluster.{{ flodl_part }}"
  loop: [packages, access, libtorch, data, source]
  loop_control:
    loop_var: flodl_part
  when: flodl_plan.workload != 'torch' or flodl_part not in ['libtorch', 'source']

- name: Prepare the script and its environment
  flodl.cluster.script:
  register: flodl_script
  when: flodl_plan.workload == 'torch'

- name: Probe again, with nothing left to excuse
  ansible.builtin.include_role:
    name: flodl.cluster.probe
  vars:
    flodl_probe_before_deploy: false
  when: not ansible_check_mode
