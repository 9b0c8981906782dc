"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: lock
short_description: Keep other runs off the cluster until this playbook ends
description:
  - Holds the lock on two of the cluster's hosts, in their memory. Run it once, with C(run_once).
  - The lock is freed when the playbook's process ends, or 30 s after its machine has gone silent.
  - Does nothing in check mode.
options:
  wait:
    description: Seconds to wait for another run.
    type: float
    default: 600
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Take the cluster's lock
  flodl.cluster.lock:
  run_once: true
"""

RETURN = r"""
hosts:
  description: The hosts that hold the lock. None do in check mode, or without a cluster file.
  type: list
  returned: success
"""
