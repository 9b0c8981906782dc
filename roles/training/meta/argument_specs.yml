---
argument_specs:
  main:
    short_description: Prepare a host for floDl's workload
    description:
      - Runs the roles packages, access, libtorch, data and source as the cluster file asks, then probes again.
      - Does nothing under another workload.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
