---
- name: Deliver the weights
  flodl.cluster.weights:
