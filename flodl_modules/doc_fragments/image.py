"""The options of the modules that check the builder of an image."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  cluster:
    description: The cluster's name.
    type: str
    required: true
  home:
    description: The folder that holds our state. By default C($FLODL_HOME), else C(~/.flodl).
    type: str
  control:
    description: What marks the control node, which is refused. The action plugin sets it.
    type: dict
"""
