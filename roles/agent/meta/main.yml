---
dependencies:
  - role: flodl.cluster.runtime
  - role: flodl.cluster.weights
