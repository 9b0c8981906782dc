---
# The steps of the role plan, by the same code. None fails, so that every host ends with a report.
- name: Survey what the host already has
  flodl.cluster.probe_survey:
  check_mode: true
  register: flodl_survey

- name: Survey the hosts outside the limit
  flodl.cluster.probe_survey:
  check_mode: true
  delegate_to: "{{ item }}"
  loop: "{{ flodl_file.outside }}"
  register: flodl_outsiders
  run_once: true # noqa: run-once[task]

- name: Plan the cluster
  flodl.cluster.probe_plan:
  check_mode: true
  register: flodl_probe_plan
  run_once: true # noqa: run-once[task]

- name: Add what was refused to the report
  flodl.cluster.probe_step:
    step: plan
