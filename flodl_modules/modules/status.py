"""Say how a host of floDl's workload stands."""

from __future__ import annotations

DOCUMENTATION = r"""
module: status
short_description: Say how a host of floDl's workload stands
description:
  - Gives its agent's state, the release that runs and the one that is staged, and the launcher's own view.
  - Changes nothing.
extends_documentation_fragment: flodl.cluster.site
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Ask the agent
  flodl.cluster.status:
  register: asked
"""

RETURN = r"""
standing:
  description: The agent's C(state), its releases, and the launcher's view of the host.
  type: dict
  returned: if the host has an agent
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.deploy.standing import host_standing


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    return {"changed": False, "standing": site.do(lambda: host_standing(site.layout))}


def main() -> None:
    module = AnsibleModule(SITE_ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
