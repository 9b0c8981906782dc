---
argument_specs:
  main:
    short_description: Stop the cluster's services, also across a reboot
    description:
      - Keeps the environment and the weights, so the next deploy is quick.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
