"""Stop a cluster on one host, and remove what it installed."""

from __future__ import annotations

DOCUMENTATION = r"""
module: teardown
short_description: Stop a cluster on one host, and remove what it installed
description:
  - Stops the services, a running build, our data mount and the private network, also across a reboot.
  - Goes by the host's own records, so the cluster file need not name the host any more.
extends_documentation_fragment: flodl.cluster.site
options:
  purge:
    description: Also remove what we installed. Data, checkpoints and training output stay.
    type: bool
    default: false
  others:
    description: The cluster's other hosts. A private network that this machine joined as one of them stays.
    type: list
    elements: str
    default: []
  expect:
    description: The C(machine) and C(marks) that the roster has for this host. Any other machine is refused.
    type: list
    elements: dict
    default: []
  stopped:
    description: The result of the task that stopped the host, whose steps a purge reports too.
    type: dict
  grants:
    description: The results of withdrawing RV(ends). Like O(stopped), only the action plugin reads it.
    type: list
    elements: dict
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Remove the cluster from this host
  flodl.cluster.teardown:
    purge: true
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: success
stays:
  description: What a purge has left, each with the reason.
  type: list
  returned: success
absent:
  description: The home folder that was searched, if it holds nothing of the cluster.
  type: str
  returned: success
neighbours:
  description: With RV(absent) and no O(expect), the other clusters that run here under this host's name.
  type: list
  returned: success
ends:
  description: Each far end with lines of this host, as M(flodl.cluster.access_grant) takes it.
  type: list
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.machine import require_machine
from ..module_utils.base.roster import neighbours
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.teardown.task import tear_down

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "purge": {"type": "bool", "default": False},
    "others": {"type": "list", "elements": "str", "default": []},
    "expect": {"type": "list", "elements": "dict", "default": []},
    "stopped": {"type": "dict"},
    "grants": {"type": "list", "elements": "dict"},
}


def act(module: Any) -> dict[str, Any]:
    given, site = module.params, Site.of(module)
    require_machine(site, given["expect"])
    result = tear_down(site, purge=given["purge"], others=given["others"], check=module.check_mode)
    unknown = result["absent"] and not (given["expect"] or given["purge"])
    return {**result, "neighbours": neighbours(site.layout) if unknown else []}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
