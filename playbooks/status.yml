---
- name: Ask the agents of floDl's workload
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  roles:
    - flodl.cluster.cluster
  tasks:
    - name: Ask how the host stands
      flodl.cluster.status:
