"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: departed
short_description: Stop or purge the hosts that are on the roster and not in the file
description:
  - Also covers a host's earlier name, home or user, and the cluster's earlier name.
  - Run it once, with C(run_once).
  - A host that cannot be reached is a warning, and stays on the roster.
options:
  state:
    description: V(purged) also removes what we installed, on hosts that are retired already too.
    type: str
    choices: [stopped, purged]
    default: stopped
  forget:
    description: Hosts that left or were replaced, whose machines are not to be asked any more.
    type: list
    elements: str
    default: []
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Stop the hosts that left the file
  flodl.cluster.departed:
  run_once: true
"""

RETURN = r"""
hosts:
  description: For each host that was visited, its C(host), C(state), C(steps) and C(notes).
  type: list
  returned: success
expected:
  description: By host of the play, the machines that the roster has for it.
  type: dict
  returned: with a cluster file
unstopped:
  description: By host, the finding on an earlier install that could not be stopped.
  type: dict
  returned: with a cluster file
"""
