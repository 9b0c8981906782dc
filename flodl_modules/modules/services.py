"""Run a release's services, or stop them for good."""

from __future__ import annotations

DOCUMENTATION = r"""
module: services
short_description: Run a release's services, or stop them for good
description:
  - Uses a system unit for root, a user unit with linger for anyone else, and otherwise a detached process.
  - Restarts only a service that runs another release or is failing.
extends_documentation_fragment: flodl.cluster.site
options:
  state:
    description: C(absent) stops the services, also across a reboot, and keeps all files.
    type: str
    choices: [started, absent]
    default: started
  release:
    description: The release to activate. Needed with O(state=started).
    type: str
author: The flodl-deploy maintainers
"""

EXAMPLES = r"""
- name: Stop the cluster
  flodl.cluster.services:
    state: absent
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import finish
from ..module_utils.services.converge import ensure_services, remove_services
from ..module_utils.site import SITE_ARGUMENTS, Site
from ..module_utils.source import stop_build

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "state": {"type": "str", "choices": ["started", "absent"], "default": "started"},
    "release": {"type": "str"},
}


def act(module: Any) -> dict[str, Any]:
    site, check = Site.of(module), module.check_mode
    if module.params["state"] == "absent":
        steps = remove_services(site, check=check)
        if not check and site.do(lambda: stop_build(site.layout.root / "source")):
            steps.append("stop the build")
    else:
        steps = ensure_services(site, module.params["release"], check=check)
    return {"changed": bool(steps), "steps": steps}


def main() -> None:
    module = AnsibleModule(
        ARGUMENTS, required_if=[("state", "started", ["release"])], supports_check_mode=True
    )
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
