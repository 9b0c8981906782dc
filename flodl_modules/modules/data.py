"""Verify the data path, or mount it and keep it mounted."""

from __future__ import annotations

DOCUMENTATION = r"""
module: data
short_description: Verify the data path, or mount it and keep it mounted
description:
  - With O(data_source), mounts it read-only as the service's user, under a systemd unit of its own.
  - Repairs a stale mount. Never covers another mount, a writable one, or a folder with files in it.
extends_documentation_fragment: flodl.cluster.site
options:
  data_path:
    description: The folder that the job reads. With O(data_source), by default C(/flodl/data).
    type: str
  data_source:
    description: C(sshfs://[user@]host[:port][:]/path).
    type: str
  identity_file:
    description: A private key on the host, used as it is in place of the host's own keys.
    type: str
  ssh_options:
    description: Options for C(ssh -o), as C(Key=Value). They win over ours.
    type: list
    elements: str
    default: []
  timeout:
    description: Seconds in which the data path must answer.
    type: float
    default: 10
  awaited:
    description: In check mode, whether an earlier task would have made the keys. The action plugin sets it.
    type: bool
    default: false
  state:
    description: V(absent) ends the mount that this module set up, and removes its unit.
    type: str
    choices: [present, absent]
    default: present
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Mount the data
  flodl.cluster.data:
    data_source: sshfs://op@nas/export/data
"""

RETURN = r"""
path:
  description: The absolute path to hand to the job, or null.
  returned: success
  type: str
steps:
  description: What had to change, in words.
  returned: success
  type: list
  elements: str
"""

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.tasks.data import ARGUMENTS, act


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
