---
namespace: flodl
name: cluster
version: 0.1.0
readme: README.md
authors:
  - The flodl-deploy maintainers
description: Takes machines from one cluster file to a joined cluster.
license:
  - MIT
tags:
  - infrastructure
  - linux
