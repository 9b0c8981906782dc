---
argument_specs:
  main:
    short_description: Build the runtime's Python environment
    description:
      - Sends the wheels that fit the host, and builds the environment there with uv.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
