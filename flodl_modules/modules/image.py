"""Install what boots a clone."""

from __future__ import annotations

DOCUMENTATION = r"""
module: image
short_description: Install what boots a clone
description:
  - Writes the agent, its recipe and its enabled units. It starts nothing, and needs no running systemd.
  - The action plugin fills in every option.
extends_documentation_fragment: flodl.cluster.account
options:
  image:
    description: What a clone knows of its cluster, as JSON.
    type: str
    required: true
  app:
    description: The SHA-256 of the agent's zipapp.
    type: str
    required: true
  python:
    description: The interpreter that runs it at boot.
    type: str
    required: true
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Install the agent and its units
  flodl.cluster.image:
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: success
"""

import json
from typing import Any

from ..module_utils.base.entry import ACCOUNT_ARGUMENTS, account_of, finish
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.image.install import ensure_image
from ..module_utils.image.record import Image, Places

ARGUMENTS = {
    **ACCOUNT_ARGUMENTS,
    **{name: {"type": "str", "required": True} for name in ("image", "app", "python")},
}


def act(module: Any) -> dict[str, Any]:
    given, image = module.params, Image.from_json(json.loads(module.params["image"]))
    steps = ensure_image(
        image,
        Places(image.cluster),
        account_of(module),
        python=given["python"],
        app=given["app"],
        check=module.check_mode,
    )
    return {"changed": bool(steps), "steps": steps, "diff": {"prepared": "\n".join(steps)} if steps else {}}


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
