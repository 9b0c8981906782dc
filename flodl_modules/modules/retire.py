"""Take a host out of a cluster."""

from __future__ import annotations

DOCUMENTATION = r"""
module: retire
short_description: Take a host out of a cluster
description:
  - M(flodl.cluster.roster) runs it on each host that has left the cluster file.
extends_documentation_fragment: flodl.cluster.site
options:
  state:
    description:
      - V(retired) stops all that the cluster runs here, and destroys its token and ssh keys.
      - V(retiring) has the host do so when its training job ends, and V(kept) calls that off.
      - V(seen) only says what runs.
    type: str
    choices: [seen, retired, retiring, kept]
    default: seen
  others:
    description: The cluster's hosts. A private network that this machine joined as one of them stays.
    type: list
    elements: str
    default: []
  expect:
    description: The C(machine) and C(marks) that the roster has for this host. Any other machine is refused.
    type: list
    elements: dict
    default: []
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Leave when the job has ended
  flodl.cluster.retire:
    cluster: lab
    host: gpu3
    state: retiring
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: unless O(state=seen)
training:
  description: Whether to stop it may end a job.
  type: bool
  returned: with O(state=seen)
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.machine import require_machine
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.teardown.retirement import look, reinstate, retire, retire_later

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "state": {"type": "str", "choices": ["seen", "retired", "retiring", "kept"], "default": "seen"},
    "others": {"type": "list", "elements": "str", "default": []},
    "expect": {"type": "list", "elements": "dict", "default": []},
}


def act(module: Any) -> dict[str, Any]:
    site, state, check = Site.of(module), module.params["state"], module.check_mode
    require_machine(site, module.params["expect"])
    if state == "seen":
        return {"changed": False, **look(site)}
    if state == "kept":
        return reinstate(site, check=check)
    return (retire if state == "retired" else retire_later)(site, module.params["others"], check=check)


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
