"""Put a node's tensors in its checkpoint folder."""

from __future__ import annotations

DOCUMENTATION = r"""
module: weights
short_description: Put a node's tensors in its checkpoint folder
description:
  - The action plugin sends each missing unit (the embedding, a layer, the head) as a file of its own.
  - The host packs it at the node's precision, where that makes it smaller.
  - A checkpoint that is there already is checked by hash, once, and never altered.
extends_documentation_fragment: flodl.cluster.site
options:
  ckpt_dir:
    description: The node's checkpoint folder.
    type: str
    required: true
  port:
    description: The node's port, which tells it from others on the host.
    type: int
    required: true
  signature:
    description: The model's signature.
    type: str
    required: true
  units:
    description:
      - By the name of each wanted file, the SHA-256 of the unit that has been sent for it.
      - An empty hash means that the file is packed from the node's own unpacked one.
    type: dict
    default: {}
  packer:
    description: What packs units. It has the keys C(app), C(environment), C(precision) and C(stall).
    type: dict
  checkpoint:
    description: The SHA-256 that each of the user's own files must have.
    type: dict
    default: {}
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Deliver the weights
  flodl.cluster.weights:
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed, unless the task gives O(ckpt_dir)
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.install.weights import Packer, Store, ensure_checkpoint, ensure_units

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "ckpt_dir": {"type": "str", "required": True},
    "port": {"type": "int", "required": True},
    "signature": {"type": "str", "required": True},
    "units": {"type": "dict", "default": {}},
    "packer": {"type": "dict"},
    "checkpoint": {"type": "dict", "default": {}},
}


def act(module: Any) -> dict[str, Any]:
    site, given, check = Site.of(module), module.params, module.check_mode
    store = Store.of(site.account, given["ckpt_dir"], site.cluster, site.host, given["port"])
    packer = Packer.of(site.layout, **given["packer"]) if given["packer"] else None
    placed = site.do(lambda: ensure_units(store, given["signature"], given["units"], packer, check=check))
    checked = site.do(lambda: ensure_checkpoint(site.layout, store, given["checkpoint"], check=check))
    return {"changed": placed or checked}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
