---
dependencies:
  - role: flodl.cluster.supply
