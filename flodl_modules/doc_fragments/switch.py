"""The options of the modules that change which release runs."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  force:
    description: Wait for no request, and restart a job that runs on another version.
    type: bool
    default: false
  stall:
    description: Seconds without a token after which requests in flight are given up.
    type: float
    default: 120
"""
