---
- name: Stop the services
  flodl.cluster.services:
    state: absent
