"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: verdict
short_description: Say which state each host has reached
description:
  - Runs once, on the control node. Fails unless every host of the play has the state that the file asks for.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Give the verdict
  flodl.cluster.verdict:
  run_once: true
"""

RETURN = r"""
hosts:
  description: Each host with its C(state) and C(notes).
  type: list
  returned: success
"""
