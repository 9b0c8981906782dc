---
argument_specs:
  main:
    short_description: Internal. Read the cluster file and apply its connection settings
    description:
      - A part of the other roles, and not for a play of your own.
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
