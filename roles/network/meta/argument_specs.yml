---
argument_specs:
  main:
    short_description: Internal. Put the hosts on the cluster's private WireGuard network
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Does nothing unless the file says C(deploy.network) is C(wireguard). Needs root.
      - Where the probe could not yet call across the network, it is run again.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
