"""Put a node's tensors in its checkpoint folder."""

from __future__ import annotations

DOCUMENTATION = r"""
module: weights
short_description: Put a node's tensors in its checkpoint folder
description:
  - The action plugin sends each missing unit (the embedding, a layer, the head) as a file of its own.
  - With C(deploy.weights_from), the host downloads it from the hub instead.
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
  download:
    description: What to download from the hub, in place of the rest. Its keys are not a stable interface.
    type: dict
  authorization:
    description: The header that opens the hub's files. It is not stored, and goes to no other server.
    type: str
  env:
    description: Environment variables for the download, such as a proxy. They are not logged.
    type: dict
    default: {}
  stall:
    description: Seconds without progress after which a download gives up.
    type: float
    default: 120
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
hashes:
  description: The SHA-256 of each downloaded unit that is ready, by its key.
  type: dict
  returned: when the task gives O(download)
"""

import os
from typing import Any

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.install.hub import Downloader
from ..module_utils.install.weights import Packer, Store, ensure_checkpoint, ensure_units

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "ckpt_dir": {"type": "str", "required": True},
    "port": {"type": "int", "required": True},
    "signature": {"type": "str", "required": True},
    "units": {"type": "dict", "default": {}},
    "packer": {"type": "dict"},
    "checkpoint": {"type": "dict", "default": {}},
    "download": {"type": "dict"},
    "authorization": {"type": "str", "no_log": True},
    "env": {"type": "dict", "default": {}},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site, given, check = Site.of(module), module.params, module.check_mode
    store = Store.of(site.account, given["ckpt_dir"], site.cluster, site.host, given["port"])

    def download() -> dict[str, str]:
        os.environ.update({name: str(value) for name, value in given["env"].items()})
        with site.layout.lock():  # that of an interrupted deploy may still run
            return Downloader(store.incoming, given["authorization"], given["stall"]).run(given["download"])

    if given["download"]:
        return {"changed": True, "hashes": {} if check else site.do(download)}
    packer = Packer.of(site.layout, **given["packer"]) if given["packer"] else None
    placed = site.do(lambda: ensure_units(store, given["signature"], given["units"], packer, check=check))
    checked = site.do(lambda: ensure_checkpoint(site.layout, store, given["checkpoint"], check=check))
    return {"changed": placed or checked}


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
