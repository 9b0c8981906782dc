"""Put a host on its cluster's private WireGuard network, or take it off."""

from __future__ import annotations

DOCUMENTATION = r"""
module: network
short_description: Put a host on its cluster's private WireGuard network, or take it off
description:
  - Needs root and systemd. Installs the programs that the host lacks, and waits until the hub has answered.
  - An update leaves the running tunnel as it is.
extends_documentation_fragment: flodl.cluster.site
options:
  state:
    description:
      - V(absent) removes the service, its interfaces, rules and keys.
      - V(unused) does so unless a job runs on the network.
    type: str
    choices: [present, absent, unused]
    default: present
  settings:
    description: The host's part in the network, as a map. Needed with O(state=present).
    type: json
  secret:
    description: What the network derives from the token. Needed with O(state=present).
    type: str
  others:
    description: The names of the cluster's other hosts.
    type: list
    elements: str
    default: []
  limited:
    description: Whether the run leaves some of them out, in which case a change of token is refused.
    type: bool
    default: false
  stall_timeout:
    description: Seconds that the package manager may make no progress.
    type: float
    default: 120
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Leave the private network
  flodl.cluster.network:
    state: absent
  become: true
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: success
status:
  description: The host's C(address), whether it is behind C(nat), and the path to each of its C(peers).
  type: dict
  returned: success
"""

import json
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.account import service_account
from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.network.install import ensure_network, network_diffs, remove_network, status_of
from ..module_utils.network.obstacles import programs
from ..module_utils.network.settings import NetworkSettings
from ..module_utils.network.users import check_alone, check_same_token, is_in_use
from ..module_utils.packages import Needs, ensure_packages

WAIT = 60.0
ARGUMENTS = {
    **SITE_ARGUMENTS,
    "state": {"type": "str", "choices": ["present", "absent", "unused"], "default": "present"},
    "settings": {"type": "json"},
    "secret": {"type": "str", "no_log": True},
    "others": {"type": "list", "elements": "str", "default": []},
    "limited": {"type": "bool", "default": False},
    "stall_timeout": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site, given, check = Site.of(module), module.params, module.check_mode
    diff = []
    if given["state"] == "present":
        settings, stall = NetworkSettings.from_json(json.loads(given["settings"])), given["stall_timeout"]
        check_alone(site, given["others"])
        if given["limited"]:
            check_same_token(site, given["secret"])
        diff = network_diffs(settings) if module._diff else []
        packages = ensure_packages(Needs(programs()), service_account(None), stall=stall, check=check)
        steps = [f"install {name}" for name in packages] + ensure_network(
            settings, given["secret"], wait=WAIT, in_use=is_in_use(site), check=check
        )
    else:
        stays = given["state"] == "unused" and is_in_use(site)
        steps = [] if stays else remove_network(site.cluster, check=check)
    return {"changed": bool(steps), "steps": steps, "diff": diff, "status": status_of(site.cluster)}


def main() -> None:
    required_if = [("state", "present", ["settings", "secret"])]
    module = AnsibleModule(ARGUMENTS, required_if=required_if, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
