"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: probe_step
short_description: One step of the probe role
description:
  - A part of the role C(flodl.cluster.probe), and of no use outside it.
  - No step fails for a host's sake, so that every host ends with a report in the fact C(flodl_report).
options:
  step:
    description: >-
      Look at the host, compare all hosts once they have called each other, set the host's report, or add what
      the plan refuses. For the deep probe, start the workers, direct them, or add their results.
    type: str
    choices: [survey, compare, report, plan, workers, measure, deep]
    required: true
  settings:
    description: The role's variables, without their prefix.
    type: dict
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Probe the hosts
  ansible.builtin.import_role:
    name: flodl.cluster.probe
"""

RETURN = r"""
kept:
  description: What the later steps need of this host, as JSON.
  type: str
  returned: with O(step=survey)
verdicts:
  description: By host, its report as JSON.
  type: dict
  returned: with O(step=compare)
further:
  description: The parts with which the probe goes on, of V(plan) and V(deep).
  type: list
  returned: with O(step=report)
started:
  description: What the module M(flodl.cluster.deep) returned, as JSON.
  type: str
  returned: with O(step=workers)
measured:
  description: Each host's results and findings, as JSON.
  type: str
  returned: with O(step=measure)
"""
