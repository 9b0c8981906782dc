---
- name: Download once for all hosts
  flodl.cluster.fetch:
  run_once: true # noqa: run-once[task]

- name: Create the folders that only root can
  flodl.cluster.folders:
