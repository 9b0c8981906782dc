---
- name: Run the hub on the controller's host
  flodl.cluster.network:
  register: flodl_network_hub
  when: inventory_hostname == flodl_file.hub

- name: Connect the other hosts to it
  flodl.cluster.network:
  register: flodl_network_spoke
  when: inventory_hostname != flodl_file.hub

# A training host is probed again anyway, once it is prepared.
- name: Probe again, across the tunnel
  ansible.builtin.include_role:
    name: flodl.cluster.probe
    rolespec_validate: false # which would cost every host a task
  when:
    - flodl_network_hub.unproven | default(false) or flodl_network_spoke.unproven | default(false)
    - not flodl_file.trains
    - not ansible_check_mode
