---
argument_specs:
  main:
    short_description: Keep other runs off the cluster until this playbook ends
    description:
      - Run it after the role C(cluster), and before anything looks at a host.
    options:
      flodl_lock_wait:
        description: Seconds to wait for another run. By default the environment's C(FLODL_LOCK_WAIT), else 600.
        type: float
