"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: image_plan
short_description: Plan one variant of an image
description:
  - Runs on the control node. Registered as C(flodl_plan), it tells the modules of a deploy what to prepare.
options:
  variant:
    description: A libtorch variant or a torch build.
    type: str
    required: true
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Plan the variant
  flodl.cluster.image_plan:
    variant: cpu
  register: flodl_plan
"""

RETURN = r"""
hosts:
  description: By the builder's name, the C(folders), C(environment) and C(steps) to prepare.
  type: dict
  returned: success
workload:
  description: The file's workload, such as V(torch).
  type: str
  returned: success
"""
