"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: replan
short_description: Plan again without the weight files that are damaged
description:
  - Runs once, on the control node, after M(flodl.cluster.weights_check).
  - Register its result as C(flodl_plan).
  - With no damage it returns the plan as it was.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Plan to replace what is damaged
  flodl.cluster.replan:
  register: flodl_plan
  run_once: true
"""

RETURN = r"""
hosts:
  description: By host, its manifest and what it has yet to do. Its keys are not a stable interface.
  type: dict
  returned: success
stages:
  description: The pipeline's stages, each with its node and layers.
  type: list
  returned: success
workload:
  description: The file's workload, such as V(torch), or null for a file that asks for none.
  type: str
  returned: success
"""
