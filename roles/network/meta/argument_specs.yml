---
argument_specs:
  main:
    short_description: Put the hosts on the cluster's private WireGuard network
    description:
      - Does nothing unless the file says C(deploy.network) is C(wireguard). Needs root.
      - Where the probe could not yet call across the network, it is run again.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
