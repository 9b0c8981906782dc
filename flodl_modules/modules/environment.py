"""Build the runtime's Python environment."""

from __future__ import annotations

DOCUMENTATION = r"""
module: environment
short_description: Build the runtime's Python environment
description:
  - Builds it with uv beside its place, checks that it imports, and moves it there in one step.
  - The action plugin first sends the wheels, and a standalone Python where the host's will not do.
extends_documentation_fragment: flodl.cluster.site
options:
  recipe:
    description:
      - The environment's C(name), C(requirements), C(imports), C(wheels), C(torch) and C(python).
      - It may have C(constraints), and C(gpus) that its torch must drive.
    type: dict
    required: true
  index:
    description: Package indexes to install from, instead of the wheels.
    type: list
    elements: str
    default: []
  env:
    description: Environment variables for the build, such as a proxy.
    type: dict
    default: {}
  stall:
    description: Seconds without progress after which the module gives up.
    type: float
    default: 120
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Build the environment
  flodl.cluster.environment:
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed, unless the task gives O(recipe)
"""

from typing import Any

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.install.environment import Recipe, ensure_environment

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "recipe": {"type": "dict", "required": True},
    "index": {"type": "list", "elements": "str", "default": [], "no_log": True},
    "env": {"type": "dict", "default": {}},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site, given = Site.of(module), module.params
    recipe = Recipe(**given["recipe"], index=given["index"], env=given["env"])
    return {
        "changed": site.do(
            lambda: ensure_environment(site.layout, recipe, stall=given["stall"], check=module.check_mode)
        )
    }


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
