"""Create folders for the user who runs the services."""

from __future__ import annotations

DOCUMENTATION = r"""
module: folders
short_description: Create folders for the user who runs the services
description:
  - Needs root for O(paths). A folder that exists is left as it is.
  - Notes on the host what is about to be made, so that a purge finds it whatever the file says by then.
extends_documentation_fragment: flodl.cluster.site
options:
  paths:
    description: Absolute paths.
    type: list
    elements: str
    required: true
  stores:
    description: The folders that weights are about to be sent to.
    type: list
    elements: str
    default: []
  scratch:
    description: Whether an agent will make floDl's C(~/.flodl/data).
    type: bool
    default: false
  record:
    description: Whether to note anything. An image has no such record.
    type: bool
    default: true
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Make room for the cluster
  flodl.cluster.folders:
    paths: [/opt/flodl]
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed, unless the task gives O(paths)
"""

from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.installed import begin, ensure_folders, note_folder, note_tree
from ..module_utils.base.site import SITE_ARGUMENTS, Site

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "paths": {"type": "list", "elements": "str", "required": True},
    "stores": {"type": "list", "elements": "str", "default": []},
    "scratch": {"type": "bool", "default": False},
    "record": {"type": "bool", "default": True},
}


def act(module: Any) -> dict[str, Any]:
    site, given = Site.of(module), module.params
    if module.check_mode or not given["record"]:
        return {"changed": ensure_folders(site.account, given["paths"], check=module.check_mode)}
    changed = begin(site, given["paths"])
    for store in map(Path, given["stores"]):
        note_tree(site, store, weights=True)
    if given["scratch"]:
        note_folder(site, site.account.home / ".flodl/data")
    return {"changed": changed}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
