---
- name: Read the cluster file
  flodl.cluster.cluster:
