"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: agenda
short_description: List what each host has to do
description:
  - Runs once, on the control node, after M(flodl.cluster.plan). Register its result as C(flodl_agenda).
  - C(preparing) names the hosts that lack something, C(dead) those that did not answer, and C(needed) those
    that must be prepared before any service changes. C(standing) holds the state of each host that need not
    be waited for.
author: The flodl-deploy maintainers
"""

EXAMPLES = r"""
- name: List what each host has to do
  flodl.cluster.agenda:
  register: flodl_agenda
  run_once: true
"""
