---
- name: Bake golden images
  hosts: "{{ query('flodl.cluster.hosts', builders=true) }}"
  gather_facts: false
  strategy: linear
  any_errors_fatal: true
  roles:
    - flodl.cluster.image
