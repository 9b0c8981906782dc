"""Remove a builder's identity and secrets."""

from __future__ import annotations

DOCUMENTATION = r"""
module: seal
short_description: Remove a builder's identity and secrets
description:
  - Removes the machine id, SSH host keys, its users' keys, cloud-init's state, logs, our node identity and
    any token. This cannot be undone, and no new SSH login works until the next boot.
  - Refuses the control node, unless the task gives O(this_machine). The action plugin fills in the rest.
extends_documentation_fragment: [flodl.cluster.account, flodl.cluster.image]
options:
  this_machine:
    description: Allow sealing the control node.
    type: bool
    default: false
  identity_file:
    description: A private key outside C(~/.ssh) to remove too.
    type: str
  sought:
    description: The SHA-256 of each token that must not stay on the disk.
    type: list
    elements: str
    default: []
  kept:
    description: Patterns of the paths of private keys that may stay. Any other is refused.
    type: list
    elements: str
    default: []
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Seal the builder
  flodl.cluster.seal:
"""

RETURN = r"""
steps:
  description: What was removed, in words.
  type: list
  returned: success
"""

from pathlib import Path
from typing import Any

from ..module_utils.base.entry import account_of, finish
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.image.builder import BUILDER_ARGUMENTS, check_builder
from ..module_utils.image.seal import Disk, Sealing

ARGUMENTS = {
    **BUILDER_ARGUMENTS,
    "this_machine": {"type": "bool", "default": False},
    "identity_file": {"type": "str"},
    "sought": {"type": "list", "elements": "str", "default": []},
    "kept": {"type": "list", "elements": "str", "default": []},
}


def act(module: Any) -> dict[str, Any]:
    account, given = account_of(module), module.params
    home = account.flodl_home(given["home"])
    check_builder(given["control"], home)
    key = given["identity_file"] and account.expand(given["identity_file"])
    sealing = Sealing(Disk(Path("/")), home, key)
    steps = sealing.seal(given["sought"], given["kept"], check=module.check_mode)
    return {
        "changed": bool(steps),
        "steps": steps,
        "diff": {"prepared": "\n".join(steps)} if steps else {},
    }


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
