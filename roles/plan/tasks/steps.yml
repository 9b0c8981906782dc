---
- name: Survey what the host already has
  flodl.cluster.survey:
  register: flodl_survey

- name: Go on without a host that is dead, or was discovered and failed
  ansible.builtin.meta: end_host
  when: flodl_survey.left_out is defined or flodl_survey.dead is defined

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

- name: List what each host has to do
  flodl.cluster.agenda:
  register: flodl_agenda
  run_once: true # noqa: run-once[task]
