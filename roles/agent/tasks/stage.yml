---
- name: Stage the release
  flodl.cluster.release:
