---
argument_specs:
  main:
    short_description: Check that every host can run the job, alone and with the others
    description:
      - Sets the fact C(flodl_report) on every host, reachable or not, and then fails each red one.
      - What a host needs follows from the cluster file. With no file, the rules are floDl's.
      - With a file it also plans as a deploy does, and reports what that would refuse.
      - Changes no host. The checks across hosts need the linear strategy.
    options:
      flodl_probe_cpu:
        description: Waive the GPU that floDl's rules require.
        type: bool
        default: false
      flodl_probe_skip_mount:
        description: Do not look at the data path.
        type: bool
        default: false
      flodl_probe_skip_libtorch:
        description: Do not look for libtorch or NCCL.
        type: bool
        default: false
      flodl_probe_skip_plan:
        description: Check the hosts alone, and not what a deploy of the cluster file would refuse.
        type: bool
        default: false
      flodl_probe_data_path:
        description: The data path, in place of the file's.
        type: str
      flodl_probe_libtorch_path:
        description: A libtorch variant's folder, a folder that holds C(.active), or such a file.
        type: str
      flodl_probe_docker:
        description: The compose service that brings NCCL, which is then not sought on the host.
        type: str
      flodl_probe_strict:
        description: Count warnings as errors.
        type: bool
        default: false
      flodl_probe_timeout:
        description: Seconds that each look at a host may take.
        type: float
        default: 20
      flodl_probe_bandwidth:
        description: Measure the bandwidth between hosts.
        type: bool
        default: false
      flodl_probe_deep:
        description: Also run work in the deployed environment, and name what is slower than its like. A deploy's probe does not.
        type: bool
        default: false
      flodl_probe_show_warnings:
        description: Print the report's warnings as Ansible warnings.
        type: bool
        default: true
      flodl_probe_before_deploy:
        description: Let a host pass whose only faults a deploy mends, such as a libtorch that the file asks for.
        type: bool
        default: false
      flodl_probe_spare_dead:
        description: Do not fail an unreachable host yet, so that the others can be prepared.
        type: bool
        default: false
