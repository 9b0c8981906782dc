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
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Restore the old version
  flodl.cluster.rollback:
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed
trouble:
  description: The refusal that this step met. Only O(step=report) fails the run.
  type: dict
  returned: if it met one
serving:
  description: Whether a token passed through the old pipeline.
  type: bool
  returned: with O(step=serve)
rollback:
  description: The hosts C(restored), whether they are C(serving), and the C(findings).
  type: dict
  returned: with O(step=report)
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.deploy.services import roll_back, with_window_warning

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
    finish(module, lambda: with_window_warning(Site.of(module), lambda: act(module)))


if __name__ == "__main__":
    main()
