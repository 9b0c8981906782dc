---
argument_specs:
  main:
    short_description: Internal. Bake a host into a golden image
    description:
      - A part of the playbook C(flodl.cluster.image), and not for a play of your own.
      - Installs the agent, its recipe, each variant and the enabled unit. It starts nothing and dials nothing.
      - The host needs no GPU and no running systemd.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_seal:
        description: Then remove the host's identity, keys and logs. This cannot be undone.
        type: bool
        default: false
      flodl_seal_this_machine:
        description: Let O(flodl_seal) apply to the machine that runs the playbook.
        type: bool
        default: false
