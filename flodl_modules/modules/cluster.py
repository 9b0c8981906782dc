"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: cluster
short_description: Read the cluster file's connection settings
description:
  - Loads the file that C(flodl_config) names.
  - Runs on the control node and touches no host.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Read the cluster file
  flodl.cluster.cluster:
"""

RETURN = r"""
settings:
  description: Each C(ansible_*) connection variable that the inventory has left unset.
  type: list
  returned: success
outside:
  description: The file's hosts that the play leaves out.
  type: list
  returned: success
workload:
  description: The file's workload, such as V(torch), or null.
  type: str
  returned: success
trains:
  description: Whether the workload's hosts follow a C(join) recipe.
  type: bool
  returned: success
serves:
  description: Whether the workload serves a pipeline.
  type: bool
  returned: success
parts:
  description: The steps that prepare a host for the workload, such as V(libtorch).
  type: list
  returned: success
hub:
  description: The host that runs the private network's hub, or null.
  type: str
  returned: success
"""
