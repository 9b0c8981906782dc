---
- name: Stop the services
  flodl.cluster.services:
    state: absent

- name: Remove the private network
  flodl.cluster.network:
    state: absent
