---
argument_specs:
  main:
    short_description: Install the programs and headers that the host's recipe needs
    description:
      - Each variable wins over the cluster file. A host that lacks nothing is left alone.
      - Without root it changes nothing, and fails with the command that an admin can run.
    options:
      flodl_config:
        description: The cluster file. The inventory plugin sets it.
        type: str
      flodl_packages_look_only:
        description: Install nothing, and fail only if the host lacks a package that it cannot install.
        type: bool
        default: false
      flodl_packages_programs:
        description: Programs that must be on the service's PATH, such as V(sshfs), V(c++) or V(cargo).
        type: list
        elements: str
      flodl_packages_headers:
        description: Whether a build needs the headers of the GPU toolkit that goes with the libtorch.
        type: bool
      flodl_libtorch_variant:
        description: That libtorch, as for the role that installs it. By default the active one.
        type: str
      flodl_libtorch_home:
        description: The folder that holds C(libtorch/). By default C($FLODL_HOME), else C(~/.flodl).
        type: str
      flodl_packages_user:
        description: Who must be able to run them. By default whoever logs in.
        type: str
      flodl_packages_stall_timeout:
        description: Seconds that a package manager may make no progress. By default 120.
        type: float
