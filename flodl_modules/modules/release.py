"""Write a release beside the active one."""

from __future__ import annotations

DOCUMENTATION = r"""
module: release
short_description: Write a release beside the active one
description:
  - A release holds the agent, the runtime, each service's settings and the token. Nothing restarts.
extends_documentation_fragment: flodl.cluster.site
options:
  manifest:
    description: What the release is made from, as JSON.
    type: str
    required: true
  files:
    description: The SHA-256 of each file that has been sent, by its name in the release.
    type: dict
    required: true
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Stage the release
  flodl.cluster.release:
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed, unless the task gives O(manifest)
"""

import json
from typing import Any

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.install.release import ensure_release

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "manifest": {"type": "str", "required": True},
    "files": {"type": "dict", "required": True},
}


def act(module: Any) -> dict[str, Any]:
    site, manifest, files = Site.of(module), json.loads(module.params["manifest"]), module.params["files"]
    return {
        "changed": site.do(
            lambda: ensure_release(site.layout, site.account, manifest, files, check=module.check_mode)
        )
    }


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
