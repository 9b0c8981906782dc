---
argument_specs:
  main:
    short_description: Wait for the cluster, and say where each host stands
    description:
      - Waits until the controller lists every node and one token has passed through the whole pipeline.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
