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
# The rest of the clone. `plugins` is a link to flodl_modules, which must therefore stay in.
build_ignore:
  - ".*"
  - "*.tar.gz"
  - "fdl.*"
  - CONTRIBUTING.md
  - Makefile
  - ansible.cfg
  - benchmarks
  - collections
  - deploy.yml
  - dist
  - docs
  - examples
  - flodl_deploy
  - flodl_runtime
  - inventory
  - pyproject.toml
  - schemas
  - shared
  - tests
