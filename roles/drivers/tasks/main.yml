---
- name: Read the cluster file
  ansible.builtin.import_role:
    name: flodl.cluster.cluster
    rolespec_validate: false

# Apart from the next, so that a host with Secure Boot or without root is heard before any has changed.
- name: See what the host's drivers lack
  flodl.cluster.drivers:
  check_mode: true
  changed_when: false
  register: flodl_drivers_lacking

- name: Install and pin them
  flodl.cluster.drivers:
  register: flodl_drivers
  when: flodl_drivers_lacking.steps | length > 0

- name: Reboot one host at a time
  flodl.cluster.drivers_reboot:
  throttle: 1
  when: flodl_drivers.reboot | default(flodl_drivers_lacking.reboot)
