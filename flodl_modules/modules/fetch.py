"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: fetch
short_description: Download what the plan needs to the control node
description:
  - Runs once, after M(flodl.cluster.plan). Each file is downloaded once for all hosts.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Download once for all hosts
  flodl.cluster.fetch:
  run_once: true
"""

RETURN = r"""
refusal:
  description: The C(findings), each with its C(code), C(cause) and C(fix).
  type: dict
  returned: failure
"""
