"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: probe_survey
short_description: Survey a host for the probe
description:
  - A part of the role C(flodl.cluster.probe), and of no use outside it.
  - Does what M(flodl.cluster.survey) does, and returns its refusals under C(refusals) instead of failing.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Probe the hosts
  ansible.builtin.import_role:
    name: flodl.cluster.probe
"""

RETURN = r"""
refusals:
  description: The findings with which a deploy's survey would refuse this host.
  type: list
  returned: if the host was surveyed
stopped:
  description: A deploy would stop at this host before it plans.
  type: bool
  returned: if it would
"""
