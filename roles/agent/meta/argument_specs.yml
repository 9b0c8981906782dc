---
argument_specs:
  main:
    short_description: Internal. Run the controller and one agent for each node
    description:
      - A part of the playbook C(flodl.cluster.deploy), and not for a play of your own.
      - Stages the release on every host, lets requests in flight finish, then restarts what changed.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_force:
        description: Apply changes now. This restarts training, and waits for no request.
        type: bool
        default: false
      flodl_new_token:
        description: Replace the token that flodl-deploy has made.
        type: bool
        default: false
