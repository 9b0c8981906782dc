---
- name: Read the weights that are about to be loaded, or are in doubt
  flodl.cluster.weights_check:
  register: flodl_weights_check

- name: Plan to replace what is damaged
  flodl.cluster.replan:
  register: flodl_plan
  run_once: true # noqa: run-once[task]
