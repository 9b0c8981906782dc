---
- name: Stop the services
  flodl.cluster.services:
    state: absent
  register: flodl_stopped

- name: Go on without a discovered host that does not answer
  ansible.builtin.meta: end_host
  when: flodl_stopped.left_out is defined

- name: Remove the private network
  flodl.cluster.network:
    state: absent
