---
- name: Stop the cluster
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  roles:
    - flodl.cluster.teardown
