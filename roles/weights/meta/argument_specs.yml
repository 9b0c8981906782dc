---
argument_specs:
  main:
    short_description: Internal. Give each node its own tensors
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Sends only the layers that a node lacks, and checks them by hash.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
