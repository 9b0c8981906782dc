---
argument_specs:
  main:
    short_description: Read the cluster file and apply its connection settings
    description:
      - Every other role depends on this one. Settings that the inventory makes win over the file's.
    options:
      flodl_takes_lock:
        description: Whether to keep other runs off the cluster until this playbook ends.
        type: bool
        default: false
      flodl_lock_wait:
        description: Seconds to wait for another run. By default the environment's C(FLODL_LOCK_WAIT), else 600.
        type: float
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
