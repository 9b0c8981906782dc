---
argument_specs:
  main:
    short_description: Give each node its own tensors
    description:
      - Sends only the layers that a node lacks, and checks them by hash.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
