---
- name: Read the hosts' logs
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  roles:
    - flodl.cluster.cluster
  tasks:
    - name: Read the ends of the logs
      flodl.cluster.logs:
        lines: "{{ flodl_log_lines | default(100) }}"
