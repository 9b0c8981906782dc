---
argument_specs:
  main:
    short_description: Internal. Download what the hosts lack, and make room for it
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Downloads each file once, to the control node. With root it creates the folders that the file names.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
