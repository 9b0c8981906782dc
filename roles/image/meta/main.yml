---
dependencies:
  - role: flodl.cluster.cluster
