"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: cluster
short_description: Read the cluster file's connection settings
description:
  - Loads the file that C(flodl_config) names. Returns as C(settings) each C(ansible_*) connection variable
    that the inventory has left unset, and as C(outside) the hosts that the play leaves out.
  - Runs on the control node and touches no host.
author: The flodl-deploy maintainers
"""

EXAMPLES = r"""
- name: Read the cluster file
  flodl.cluster.cluster:
"""
