---
argument_specs:
  main:
    short_description: Internal. Install the GPU drivers that the cluster file asks for
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
