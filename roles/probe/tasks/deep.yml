---
- name: Start the workers in the deployed environment
  flodl.cluster.probe_step:
    step: workers
  register: flodl_probe_workers

- name: Measure the devices and the links
  flodl.cluster.probe_step:
    step: measure
  register: flodl_probe_measured
  run_once: true # noqa: run-once[task]

- name: Add what was measured to the report
  flodl.cluster.probe_step:
    step: deep
