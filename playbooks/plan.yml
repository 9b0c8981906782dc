---
- name: Plan the cluster, changing no host
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  any_errors_fatal: true
  vars:
    flodl_probe_before_deploy: true
  roles:
    - flodl.cluster.plan
