---
- name: Plan the cluster, changing no host
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  any_errors_fatal: true
  roles:
    - flodl.cluster.plan
