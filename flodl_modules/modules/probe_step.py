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
      Look at the host, have it call the others, conclude, add what the plan refuses, or collect what the
      hosts made known. For the deep probe, start the workers, direct them, or add their results.
    type: str
    choices: [survey, pairs, verdict, plan, cards, workers, measure, deep]
    required: true
  of:
    description: The step whose cards are collected.
    type: str
    choices: [survey, pairs]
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
  description: What the host's next step needs, as JSON.
  type: str
  returned: with O(step=survey) or O(step=pairs)
card:
  description: What the other hosts need to know of this one, as JSON.
  type: str
  returned: with O(step=survey) or O(step=pairs)
cards:
  description: Every host's RV(card), as JSON.
  type: str
  returned: with O(step=cards)
further:
  description: The parts with which the probe goes on, of V(plan) and V(deep).
  type: list
  returned: with O(step=verdict)
started:
  description: What the module M(flodl.cluster.deep) returned, as JSON.
  type: str
  returned: with O(step=workers)
measured:
  description: Each host's results and findings, as JSON.
  type: str
  returned: with O(step=measure)
"""
