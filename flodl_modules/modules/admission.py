"""Wait for floDl's launcher to admit a host."""

from __future__ import annotations

DOCUMENTATION = r"""
module: admission
short_description: Wait for floDl's launcher, or a torch cluster's controller, to admit a host
description:
  - Asks the launcher from the host, through a tunnel where the recipe has one.
  - Fails when the agent cannot prepare, when its binary crashes, or when an open window turns it away.
  - Opens a new window where that of a torch cluster has expired.
extends_documentation_fragment: flodl.cluster.site
options:
  until:
    description: By default C(joined) while the launcher's window is open, else C(dialing).
    type: str
    choices: [dialing, joined]
  stall:
    description: Seconds after which the module gives up.
    type: float
    default: 120
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Wait to be admitted
  flodl.cluster.admission:
    until: joined
"""

RETURN = r"""
state:
  description: C(joined) or C(dialing).
  type: str
  returned: success
pending:
  description: Whether a job still runs on an older version.
  type: bool
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.deploy.standing import await_admission

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "until": {"type": "str", "choices": ["dialing", "joined"]},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site, given = Site.of(module), module.params
    if module.check_mode:
        return {"changed": False}
    return site.do(lambda: await_admission(site.layout, given["stall"], given["until"]))


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
