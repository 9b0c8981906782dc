---
- name: Read the cluster file
  ansible.builtin.import_role:
    name: flodl.cluster.cluster
    rolespec_validate: false # which would cost every host a task

- name: Look at the host
  flodl.cluster.probe_step:
    step: survey
    # One template, as each host compiles each. A training host is probed again once it is prepared, and
    # only those warnings count.
    settings: >-
      {{ dict(cpu=flodl_probe_cpu,
              skip_mount=flodl_probe_skip_mount,
              skip_libtorch=flodl_probe_skip_libtorch,
              data_path=flodl_probe_data_path | default(none),
              libtorch_path=flodl_probe_libtorch_path | default(none),
              docker=flodl_probe_docker | default(none),
              strict=flodl_probe_strict,
              timeout=flodl_probe_timeout,
              bandwidth=flodl_probe_bandwidth,
              deep=flodl_probe_deep,
              skip_plan=flodl_probe_skip_plan,
              show_warnings=flodl_probe_show_warnings | bool
                and not (flodl_probe_before_deploy | bool and flodl_file.trains)) }}
  register: flodl_probe_survey

- name: Have the hosts call each other, and compare them
  flodl.cluster.probe_step:
    step: compare
  register: flodl_probe_verdicts
  run_once: true # noqa: run-once[task]
