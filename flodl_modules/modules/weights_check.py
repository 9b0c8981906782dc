"""Read a host's weight files, and say which are damaged."""

from __future__ import annotations

DOCUMENTATION = r"""
module: weights_check
short_description: Read a host's weight files, and say which are damaged
description:
  - The action plugin names the files of each node that is about to start, and those that are in doubt.
  - It changes no weight file. Register its result as C(flodl_weights_check) for M(flodl.cluster.replan).
extends_documentation_fragment: flodl.cluster.site
options:
  nodes:
    description:
      - Each has its C(ckpt_dir) and C(port), the stems of its C(units) and its C(checkpoint) files.
      - The stems under C(wrong) are of files that were damaged before they were sent.
    type: list
    elements: dict
    required: true
  signature:
    description: The model's signature.
    type: str
    required: true
  stall:
    description: Seconds that reading a file may take, on top of a second for each megabyte.
    type: float
    default: 120
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Check the weights
  flodl.cluster.weights_check:
  register: flodl_weights_check
"""

RETURN = r"""
damaged:
  description: By port, for each node that has any, the stems and names of its damaged files.
  type: dict
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.install.weights import Store, find_damage

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "nodes": {"type": "list", "elements": "dict", "required": True},
    "signature": {"type": "str", "required": True},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site, given = Site.of(module), module.params

    def damaged(node: dict[str, Any]) -> list[str]:
        store = Store.of(site.account, node["ckpt_dir"], site.cluster, site.host, node["port"])
        return find_damage(
            site.layout,
            store,
            given["signature"],
            units=node.get("units", ()),
            checkpoint=node.get("checkpoint", ()),
            wrong=node.get("wrong", ()),
            stall=given["stall"],
            check=module.check_mode,
        )

    found = site.do(lambda: {str(node["port"]): damaged(node) for node in given["nodes"]})
    return {"changed": False, "damaged": {port: names for port, names in found.items() if names}}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
