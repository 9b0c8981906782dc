---
- name: Pass over a host that lacks nothing
  ansible.builtin.meta: end_role
  when: inventory_hostname not in flodl_agenda.preparing

# A choice of libtorch that cannot work is refused here, before any host has changed.
- name: Check the choice of libtorch
  flodl.cluster.libtorch:
    variant: "{{ flodl_libtorch_variant | default(omit) }}"
  check_mode: true
  diff: false
  changed_when: false
  when: "'libtorch' in flodl_agenda.preparing[inventory_hostname]"

- name: Hear of packages that a host lacks and cannot install
  ansible.builtin.include_role:
    name: flodl.cluster.packages
    rolespec_validate: false # which would cost every host a task
  vars:
    flodl_packages_look_only: true
    flodl_file_is_read: true
  when: "'packages' in flodl_agenda.preparing[inventory_hostname]"

# A file of its own, since a skipped task would register its empty result as the plan.
- name: Check the weights
  ansible.builtin.include_tasks: check_weights.yml
  when: flodl_plan.checking | default({}) | length > 0

- name: Download once for all hosts
  flodl.cluster.fetch:
  run_once: true # noqa: run-once[task]

- name: Record what will be made, and create the folders that only root can
  flodl.cluster.folders:
