---
- name: Probe the cluster
  hosts: "{{ query('flodl.cluster.hosts', file_required=false) }}"
  gather_facts: false
  strategy: linear
  roles:
    - flodl.cluster.probe
