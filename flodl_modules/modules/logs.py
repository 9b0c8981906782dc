"""Read the ends of a host's logs."""

from __future__ import annotations

DOCUMENTATION = r"""
module: logs
short_description: Read the ends of a host's logs
description:
  - Changes nothing.
extends_documentation_fragment: flodl.cluster.site
options:
  lines:
    description: How many lines of each service's log.
    type: int
    default: 100
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Read the logs
  flodl.cluster.logs:
    lines: 20
  register: read
"""

RETURN = r"""
logs:
  description: Each service's last lines.
  type: dict
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.logs import tails
from ..module_utils.base.site import SITE_ARGUMENTS, Site

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "lines": {"type": "int", "default": 100},
}


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    return {"changed": False, "logs": site.do(lambda: tails(site.layout, module.params["lines"]))}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
