"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: plan
short_description: Give each node its layers, and each host its work
description:
  - Runs once, on the control node, after M(flodl.cluster.probe) and M(flodl.cluster.survey).
  - Checks the model, access to it, memory, disk space and rights, so that a refusal comes before any change.
  - Register its result as C(flodl_plan), where the other modules look for it.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Plan the cluster
  flodl.cluster.plan:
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
