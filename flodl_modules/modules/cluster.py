"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: cluster
short_description: Apply the cluster file's connection settings to a host
description:
  - Loads the file that C(flodl_config) names and sets each C(ansible_*) connection variable that the
    inventory has left unset.
  - Runs on the control node and touches no host.
author: The flodl-deploy maintainers
"""

EXAMPLES = r"""
- name: Read the cluster file
  flodl.cluster.cluster:
"""
