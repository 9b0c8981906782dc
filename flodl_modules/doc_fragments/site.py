"""The options of every module that acts on one cluster on one host."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  cluster:
    description: The cluster's name.
    type: str
    required: true
  host:
    description: This host's name in the cluster.
    type: str
    required: true
  home:
    description: The folder that holds our state. By default C($FLODL_HOME), else C(~/.flodl).
    type: str
  user:
    description: Who runs the services and owns their files. By default whoever logs in.
    type: str
  become:
    description: Whether sudo made the module root, in which case the default O(user) is the one who ran sudo.
    type: bool
    default: false
notes:
  - Supports check mode.
  - An option that the task leaves out is filled in from the cluster file and the plan.
"""
