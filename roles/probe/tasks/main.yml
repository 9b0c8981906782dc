---
- name: Read the cluster file
  ansible.builtin.import_role:
    name: flodl.cluster.cluster
    rolespec_validate: false # which would cost every host a task

- name: Look at the host
  flodl.cluster.probe_step:
    step: survey
    settings:
      cpu: "{{ flodl_probe_cpu }}"
      skip_mount: "{{ flodl_probe_skip_mount }}"
      skip_libtorch: "{{ flodl_probe_skip_libtorch }}"
      data_path: "{{ flodl_probe_data_path | default(none) }}"
      libtorch_path: "{{ flodl_probe_libtorch_path | default(none) }}"
      docker: "{{ flodl_probe_docker | default(none) }}"
      strict: "{{ flodl_probe_strict }}"
      timeout: "{{ flodl_probe_timeout }}"
      bandwidth: "{{ flodl_probe_bandwidth }}"
      deep: "{{ flodl_probe_deep }}"
      skip_plan: "{{ flodl_probe_skip_plan }}"
      # A training host is probed again once it is prepared, and only those warnings count.
      show_warnings: >-
        {{ flodl_probe_show_warnings | bool
           and not (flodl_probe_before_deploy | bool and flodl_file.trains) }}
  register: flodl_probe_survey

- name: Collect where each host listens
  flodl.cluster.probe_step:
    step: cards
    of: survey
  register: flodl_probe_survey_cards
  run_once: true # noqa: run-once[task]

- name: Call the other hosts
  flodl.cluster.probe_step:
    step: pairs
  register: flodl_probe_pairs

- name: Collect whom each host reached
  flodl.cluster.probe_step:
    step: cards
    of: pairs
  register: flodl_probe_pairs_cards
  run_once: true # noqa: run-once[task]

- name: Compare the hosts and report
  flodl.cluster.probe_step:
    step: verdict
  register: flodl_probe_verdict

- name: Pass a host that is ready
  ansible.builtin.meta: end_role
  when: ansible_facts.flodl_report.ready and flodl_probe_verdict.further | length == 0

- name: Find what a deploy would refuse, and run work on the hosts
  ansible.builtin.include_tasks: "{{ flodl_probe_part }}.yml"
  loop: "{{ flodl_probe_verdict.further }}"
  loop_control:
    loop_var: flodl_probe_part

- name: Stop at a host that is not ready
  flodl.cluster.probe_gate:
    before_deploy: "{{ flodl_probe_before_deploy | bool }}"
    spare_dead: "{{ flodl_probe_spare_dead | bool }}"
  when: not ansible_facts.flodl_report.ready
