"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: agenda
short_description: List what each host has to do
description:
  - Runs once, on the control node, after M(flodl.cluster.plan). Register its result as C(flodl_agenda).
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: List what each host has to do
  flodl.cluster.agenda:
  register: flodl_agenda
  run_once: true
"""

RETURN = r"""
preparing:
  description: By each host that lacks something, the preparing roles that it runs.
  type: dict
  returned: success
dead:
  description: The hosts that did not answer.
  type: list
  returned: success
needed:
  description: The hosts that must be prepared before any service changes.
  type: list
  returned: success
standing:
  description: The state of each host that need not be waited for.
  type: dict
  returned: success
prepared:
  description: Whether no host lacks anything, in a cluster without a private network.
  type: bool
  returned: success
idle:
  description: Whether besides no host need be waited for.
  type: bool
  returned: success
probes_again:
  description: Whether the hosts are probed again once they are prepared.
  type: bool
  returned: success
"""
