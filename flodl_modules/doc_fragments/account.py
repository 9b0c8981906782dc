"""The options of the modules that act for the user who runs the services, with or without a cluster."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  user:
    description:
      - Who runs the services and owns their files. By default whoever logs in. Only root can name another.
    type: str
  become:
    description: Whether sudo made the module root, in which case the default O(user) is the one who ran sudo.
    type: bool
    default: false
"""
