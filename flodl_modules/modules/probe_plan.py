"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: probe_plan
short_description: Plan the cluster for the probe
description:
  - A part of the role C(flodl.cluster.probe), and of no use outside it.
  - Makes the plan that a deploy would, and returns each host's share of its refusals under C(findings).
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Probe the hosts
  ansible.builtin.import_role:
    name: flodl.cluster.probe
"""

RETURN = r"""
findings:
  description: By host, the findings that a deploy would refuse it with, as JSON.
  type: str
  returned: success
"""
