---
argument_specs:
  main:
    short_description: Internal. Build the runtime's Python environment
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Sends the wheels that fit the host, and builds the environment there with uv.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
