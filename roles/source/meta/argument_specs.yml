---
argument_specs:
  main:
    short_description: Fetch the training program's source and build it against the host's libtorch
    description:
      - Each variable wins over the cluster file. A host for which neither names a source is left alone.
      - The result is registered as C(flodl_source_result).
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_source_from:
        description: V(file:///path), V(rsync://user@host/path), or a V(git+) URL that ends in V(#ref).
        type: str
      flodl_source_cwd:
        description: The folder, relative to the tree, in which the build and the program run.
        type: str
      flodl_source_build:
        description: The command. By default C(cargo build --release).
        type: str
      flodl_source_bin:
        description: The program that it makes, relative to its folder. A run manifest overrides it.
        type: str
      flodl_source_identity_file:
        description: The host's ssh key for the origin.
        type: str
      flodl_source_ssh_options:
        description: Options for ssh, each as V(Key=Value).
        type: list
        elements: str
      flodl_source_env:
        description: Variables for the fetch and the build.
        type: dict
      flodl_source_home:
        description: The folder that holds C(libtorch/) and the build. By default C(~/.flodl).
        type: str
      flodl_source_user:
        description: Who builds, and owns the files. By default whoever logs in.
        type: str
      flodl_source_stall_timeout:
        description: Seconds that a fetch or build may print nothing and do no work. By default 120.
        type: float
