"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: probe_gate
short_description: Fail a host whose probe is red
description:
  - A part of the role C(flodl.cluster.probe). Fails with the errors in the fact C(flodl_report), as text
    in C(msg) and as data in C(refusal).
options:
  before_deploy:
    description: Pass over the faults that a deploy of the cluster file mends.
    type: bool
    default: false
  spare_dead:
    description: Let a host pass that cannot be reached, as long as another can.
    type: bool
    default: false
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Stop at a host that is not ready
  flodl.cluster.probe_gate:
"""

RETURN = r"""
refusal:
  description: The C(findings), each with its C(code), C(cause) and C(fix).
  type: dict
  returned: failure
"""
