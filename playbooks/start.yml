---
- name: Start the run of floDl's launcher
  hosts: "{{ query('flodl.cluster.hosts') }}"
  gather_facts: false
  strategy: linear
  roles:
    - flodl.cluster.cluster
  tasks:
    - name: Close the window
      flodl.cluster.start:
      run_once: true # noqa: run-once[task]
