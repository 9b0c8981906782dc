"""Create folders for the user who runs the services."""

from __future__ import annotations

DOCUMENTATION = r"""
module: folders
short_description: Create folders for the user who runs the services
description:
  - Needs root. A folder that exists is left as it is.
extends_documentation_fragment: flodl.cluster.site
options:
  paths:
    description: Absolute paths.
    type: list
    elements: str
    required: true
author: The flodl-deploy maintainers
"""

EXAMPLES = r"""
- name: Make room for the cluster
  flodl.cluster.folders:
    paths: [/opt/flodl]
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import finish
from ..module_utils.folders import ensure_folders
from ..module_utils.site import SITE_ARGUMENTS, Site

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "paths": {"type": "list", "elements": "str", "required": True},
}


def act(module: Any) -> dict[str, Any]:
    return {
        "changed": ensure_folders(Site.of(module).account, module.params["paths"], check=module.check_mode)
    }


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
