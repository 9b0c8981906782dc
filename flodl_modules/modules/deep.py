"""Start a host's workers for the deep probe."""

from __future__ import annotations

DOCUMENTATION = r"""
module: deep
short_description: Start a host's workers for the deep probe
description:
  - A part of the role C(flodl.cluster.probe), and of no use outside it.
  - Starts nothing where a job runs, and writes no file.
extends_documentation_fragment: flodl.cluster.site
options:
  peers:
    description: The other hosts' addresses, which tell the interface to use.
    type: list
    elements: str
    default: []
  patience:
    description: Seconds that one order may take.
    type: float
    default: 180
  lifetime:
    description: Seconds without an order after which the workers end.
    type: float
    default: 300
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Probe the hosts, and run work on them
  ansible.builtin.import_role:
    name: flodl.cluster.probe
  vars:
    flodl_probe_deep: true
"""

RETURN = r"""
listener:
  description: Where the workers take orders, on loopback.
  type: dict
  returned: if they were started
store:
  description: The address and port at which ranks meet. Null where the network allows none.
  type: list
  returned: if they were started
findings:
  description: Why work is left out.
  type: list
  returned: unless the host has only a controller
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.isolate import isolated
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.probe.deep import begin, lift_memlock

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "peers": {"type": "list", "elements": "str", "default": []},
    "patience": {"type": "float", "default": 180},
    "lifetime": {"type": "float", "default": 300},
}


def act(module: Any) -> dict[str, Any]:
    site, given = Site.of(module), module.params
    limits = {name: given[name] for name in ("patience", "lifetime")}
    lift_memlock()
    started = isolated(lambda: begin(site.layout, given["peers"], **limits), account=site.account)
    return {"changed": False, **started}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
