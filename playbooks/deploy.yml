---
- name: Take the cluster from its file to joined
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  any_errors_fatal: true # so no host changes unless all can, and none restarts unless all are prepared
  vars:
    flodl_probe_before_deploy: true
  roles:
    - flodl.cluster.probe
    - flodl.cluster.plan
    - flodl.cluster.network
    - flodl.cluster.supply
    - flodl.cluster.training
    - flodl.cluster.runtime
    - flodl.cluster.weights
    - flodl.cluster.agent
    - flodl.cluster.verdict
