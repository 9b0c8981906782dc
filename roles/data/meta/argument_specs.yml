---
argument_specs:
  main:
    short_description: Verify the data path, or mount it and keep it mounted
    description:
      - Each variable wins over the cluster file. A host for which neither names data is left alone.
      - The result is registered as C(flodl_data), and its C(path) is what the job reads.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_data_path:
        description: The folder that the job reads. With a source, by default C(/flodl/data).
        type: str
      flodl_data_source:
        description: C(sshfs://[user@]host[:port][:]/path), to mount read-only.
        type: str
      flodl_data_timeout:
        description: Seconds in which the data path must answer. By default 10.
        type: float
      flodl_data_state:
        description: V(absent) ends the mount and removes its unit.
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
