"""Return a host to the last version that came up."""

from __future__ import annotations

DOCUMENTATION = r"""
module: rollback
short_description: Return a host to the last version that came up
description:
  - Restores the release and, for training, libtorch and the build or script.
  - The role C(agent) does so after a failure.
extends_documentation_fragment: [flodl.cluster.site, flodl.cluster.switch]
options:
  step:
    description:
      - For the action. C(switch) restores the host, and C(join) waits until it has joined again.
      - C(serve) passes one token, and C(report) fails the run with what has happened.
    type: str
    choices: [switch, join, serve, report]
    default: switch
author: The flodl-deploy maintainers
"""

EXAMPLES = r"""
- name: Restore the old version
  flodl.cluster.rollback:
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.deploy.services import roll_back

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "step": {"type": "str", "choices": ["switch", "join", "serve", "report"], "default": "switch"},
    "force": {"type": "bool", "default": False},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    steps = roll_back(Site.of(module), module.params["stall"], force=module.params["force"])
    return {"changed": bool(steps), "steps": steps}


def main() -> None:
    module = AnsibleModule(ARGUMENTS)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
