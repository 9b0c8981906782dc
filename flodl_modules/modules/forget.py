"""Remove the control node's records of a purged cluster."""

DOCUMENTATION = r"""
module: forget
short_description: Remove the control node's records of a purged cluster
description:
  - Runs once, on the control node. The records stay if any host was left out or has failed.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Forget the cluster
  flodl.cluster.forget:
  run_once: true
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed
"""
