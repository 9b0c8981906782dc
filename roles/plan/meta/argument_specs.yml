---
argument_specs:
  main:
    short_description: Internal. Give each node its layers, and each host its work
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Changes no host. Sets the variable C(flodl_plan), or refuses the deploy with the reason.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_drain:
        description: By a node's addr, true to retire it from this run on, or false to take it back.
        type: dict
