---
argument_specs:
  main:
    short_description: Internal. Keep the list of the cluster's hosts
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Run it after the role C(plan). Its tasks C(retire), run once the cluster serves, retire the hosts that left.
    options:
      flodl_force:
        description: End a training job on a host that has to go.
        type: bool
      flodl_forget:
        description: Hosts that left the file or were replaced, whose machines are not to be asked any more.
        type: list
        elements: str
