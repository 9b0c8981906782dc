---
argument_specs:
  main:
    short_description: Internal. Stop the cluster, also across a reboot, and remove it if asked
    description:
      - A part of the playbook C(flodl.cluster.teardown), and not for a play of your own.
      - Stops the services, a running build, our data mount and the private network.
      - Without C(flodl_purge) all files stay, so the next deploy sends nothing again.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_purge:
        description: Also remove what we installed. Data, checkpoints and training output stay.
        type: bool
        default: false
      flodl_forget:
        description: Hosts that left the file or were replaced, whose machines are not to be asked any more.
        type: list
        elements: str
