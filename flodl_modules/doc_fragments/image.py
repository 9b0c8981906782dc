"""The options of the modules that act on the builder of an image."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  user:
    description: Who runs the services on a clone. By default whoever logs in.
    type: str
  become:
    description: Whether sudo made the module root, in which case the default O(user) is the one who ran sudo.
    type: bool
    default: false
"""

    GUARDED = r"""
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
