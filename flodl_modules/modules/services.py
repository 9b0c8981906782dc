"""Run a release's services, or stop them for good."""

from __future__ import annotations

DOCUMENTATION = r"""
module: services
short_description: Run a release's services, or stop them for good
description:
  - Uses a system unit or a launch daemon for root,
    a user unit with linger for anyone else, and otherwise a detached process.
  - Restarts only a service that runs another release or is failing.
extends_documentation_fragment: [flodl.cluster.site, flodl.cluster.switch]
options:
  state:
    description:
      - C(absent) stops the services, also across a reboot, and keeps all files.
      - C(idle) does so for a deploy. It spares a running job, and a rollback may undo it.
    type: str
    choices: [started, idle, absent]
    default: started
  release:
    description: The release to activate. Needed with O(state=started).
    type: str
  manifest:
    description: In check mode, the manifest of O(release) as JSON, since the host may not have that yet.
    type: str
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Stop the cluster
  flodl.cluster.services:
    state: absent
"""

RETURN = r"""
restarts:
  description: The running services that were restarted.
  type: list
  returned: with O(state=started)
steps:
  description: What changed, in words.
  type: list
  returned: success
"""

import json
import os
from typing import Any

from ..module_utils.base.entry import finish
from ..module_utils.base.records import Manifest
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.deploy.services import ensure_services, is_training, remove_services, with_window_warning
from ..module_utils.source import stop_build
from ..module_utils.system.services import choose_kind, manager_of

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "state": {"type": "str", "choices": ["started", "idle", "absent"], "default": "started"},
    "release": {"type": "str"},
    "manifest": {"type": "str"},
    "force": {"type": "bool", "default": False},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site, check = Site.of(module), module.check_mode
    state, force = module.params["state"], module.params["force"]
    if state == "idle" and not force and is_training(site):
        return {"changed": False, "steps": []}
    if state != "started":
        steps = remove_services(site, for_good=state == "absent", check=check)
        if not check and site.do(lambda: stop_build(site.layout.root / "source")):
            steps.append("stop the build")
        return {"changed": bool(steps), "steps": steps}
    release, given = module.params["release"], module.params["manifest"]
    manifest = json.loads(given) if given and check else None
    diff = unit_diffs(site, release, manifest) if module._diff else []
    steps, restarts = ensure_services(
        site, release, manifest=manifest, force=force, stall=module.params["stall"], check=check
    )
    return {"changed": bool(steps), "steps": steps, "restarts": restarts, "diff": diff}


def unit_diffs(site: Site, release: str, manifest: Manifest | None) -> list[Any]:
    manifest = manifest or site.do(lambda: site.layout.manifest(release))
    manager = manager_of(site, choose_kind(site.account, root=os.geteuid() == 0))
    return [one for service in (manifest["services"] if manifest else ()) for one in manager.diffs(service)]


def main() -> None:
    module = UnloggedModule(
        ARGUMENTS, required_if=[("state", "started", ["release"])], supports_check_mode=True
    )
    finish(module, lambda: with_window_warning(Site.of(module), lambda: act(module)))


if __name__ == "__main__":
    main()
