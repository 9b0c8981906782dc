---
dependencies:
  - role: flodl.cluster.plan
