---
dependencies:
  - role: flodl.cluster.probe
