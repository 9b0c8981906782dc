---
argument_specs:
  main:
    short_description: Internal. Prepare a host for floDl's workload
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Runs the roles packages, access, libtorch, data and source as the cluster file asks, then probes again.
      - Does nothing under another workload.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
