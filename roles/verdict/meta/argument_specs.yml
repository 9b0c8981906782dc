---
argument_specs:
  main:
    short_description: Internal. Wait for the cluster, and say where each host stands
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Waits until the controller lists every node and one token has passed through the whole pipeline.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
