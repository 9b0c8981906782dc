---
- name: Build the runtime's environment
  flodl.cluster.environment:
