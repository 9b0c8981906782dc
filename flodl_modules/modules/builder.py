"""Check that a host may be baked, and sealed."""

from __future__ import annotations

DOCUMENTATION = r"""
module: builder
short_description: Check that a host may be baked, and sealed
description:
  - Changes nothing. Refuses a login without root, a deployed host, and sealing the control node.
  - A task gives only O(seal) and O(this_machine). The action plugin fills in the rest.
extends_documentation_fragment: [flodl.cluster.account, flodl.cluster.image]
options:
  seal:
    description: Whether the bake will end by sealing the host.
    type: bool
    default: false
  this_machine:
    description: Allow sealing the control node.
    type: bool
    default: false
  app:
    description: The SHA-256 of the agent's zipapp.
    type: str
    required: true
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Check the builder
  flodl.cluster.builder:
    seal: true
  register: flodl_builder
"""

RETURN = r"""
variants:
  description: The variants to bake, each with its C(name), C(host), C(libtorch) and C(case).
  type: list
  returned: success
host_keys:
  description: By purpose, the far end's host keys that the control node trusts.
  type: dict
  returned: success
network_programs:
  description: The programs that the private network needs on this host.
  type: list
  returned: success
python:
  description: The interpreter that will run the agent at boot.
  type: str
  returned: success
"""

import os
import sys
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import account_of, finish
from ..module_utils.base.request import Request
from ..module_utils.image.builder import BUILDER_ARGUMENTS, check_builder
from ..module_utils.image.install import has_app
from ..module_utils.image.record import Places
from ..module_utils.network.obstacles import programs
from ..module_utils.system.hardware import look_at_machine

ARGUMENTS = {
    **BUILDER_ARGUMENTS,
    **{name: {"type": "bool", "default": False} for name in ("seal", "this_machine")},
    "app": {"type": "str", "required": True},
}


def act(module: Any) -> dict[str, Any]:
    account, given = account_of(module), module.params
    home = account.flodl_home(given["home"])
    check_builder(given["control"], home)
    return {
        "changed": False,
        "user": account.name,
        "flodl_home": str(home),
        # Not a virtual environment's link, which may not be in the image.
        "python": sys.executable if sys.prefix == sys.base_prefix else os.path.realpath(sys.executable),
        "system": look_at_machine(Request(), account, home).facts["system"],
        "network_programs": programs(),
        "has_app": has_app(Places(given["cluster"]), given["app"]),
    }


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
