---
argument_specs:
  main:
    short_description: Read the cluster file and apply its connection settings
    description:
      - Every other role depends on this one. Settings that the inventory makes win over the file's.
    options:
      flodl_takes_lock:
        description: Whether to run the role C(lock) too.
        type: bool
        default: false
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
