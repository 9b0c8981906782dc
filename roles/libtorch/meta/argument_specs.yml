---
argument_specs:
  main:
    short_description: Install and activate libtorch
    description:
      - Each variable wins over the cluster file. A host for which neither names a variant is left alone.
      - The result is registered as C(flodl_libtorch_result).
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_libtorch_variant:
        description: V(auto), a download such as V(cu128), or a compiled variant such as V(builds/sm61).
        type: str
      flodl_libtorch_home:
        description: The folder that holds C(libtorch/). By default C($FLODL_HOME), else C(~/.flodl).
        type: str
      flodl_libtorch_mirror:
        description: A URL with the paths of PyTorch's download site, or a folder on the control node.
        type: str
      flodl_libtorch_wheel:
        description: Take libtorch from torch's wheel. A version, or the path of a wheel on the control node.
        type: str
      flodl_libtorch_sha256:
        description: By variant, the SHA-256 that its archive must have, or a list of those allowed.
        type: dict
      flodl_libtorch_direct:
        description: Have each host download for itself.
        type: bool
      flodl_libtorch_devices:
        description: The indices of the GPUs that count. By default all.
        type: list
        elements: int
      flodl_libtorch_user:
        description: Who owns the files. By default whoever logs in.
        type: str
