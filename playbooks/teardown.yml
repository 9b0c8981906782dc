---
- name: Stop the cluster
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  vars:
    flodl_takes_lock: true
  roles:
    - flodl.cluster.teardown
