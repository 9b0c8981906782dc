---
argument_specs:
  main:
    short_description: Give a host its own keys to the tunnel, the data and the source
    description:
      - Each variable wins over the cluster file. A host that names no other machine is left alone.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_access_tunnel:
        description: The tunnel's hop, as C([user@]host[:port]).
        type: str
      flodl_access_controller:
        description: Where the hop forwards to. By default C(127.0.0.1:1337).
        type: str
      flodl_data_source:
        description: An C(sshfs://) URL.
        type: str
      flodl_access_source:
        description: An C(rsync://) or C(git+ssh://) URL.
        type: str
      flodl_access_ssh_config:
        description: The OpenSSH config file with which the control node reaches a far end.
        type: str
      flodl_access_state:
        description: V(absent) removes the far ends' lines and destroys the keys.
        type: str
        choices: [present, absent]
      flodl_identity_file:
        description: A private key on the host, used as it is in place of the host's own keys.
        type: str
      flodl_ssh_options:
        description: Options for the host's C(ssh -o), as C(Key=Value).
        type: list
        elements: str
      flodl_user:
        description: Who runs the services. By default whoever logs in.
        type: str
      flodl_home:
        description: The folder that holds our state. By default C($FLODL_HOME), else C(~/.flodl).
        type: str
