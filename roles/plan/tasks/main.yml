---
- name: Survey what the host already has
  flodl.cluster.survey:
  register: flodl_survey

- name: Go on without a discovered host that failed
  ansible.builtin.meta: end_host
  when: flodl_survey.left_out is defined

- name: Survey the hosts outside the limit
  flodl.cluster.survey:
  delegate_to: "{{ item }}"
  loop: "{{ flodl_file.outside }}"
  register: flodl_outsiders
  run_once: true # noqa: run-once[task]

- name: Plan the cluster
  flodl.cluster.plan:
  register: flodl_plan
  run_once: true # noqa: run-once[task]
