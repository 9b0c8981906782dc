"""Have floDl's launcher start its run."""

from __future__ import annotations

DOCUMENTATION = r"""
module: start
short_description: Have floDl's launcher start its run
description:
  - Closes a manual or hybrid window from this host, through a tunnel where the recipe has one.
  - It does not look at the other members. C(fdl-deploy start) first checks that their agents live.
extends_documentation_fragment: flodl.cluster.site
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Start the run
  flodl.cluster.start:
  run_once: true
"""

RETURN = r"""
reply:
  description: The launcher's, with C(armed), C(joined_ranks) and C(min_rank_start).
  type: dict
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.agent.admission import start_run
from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    return {"changed": True, "reply": site.do(lambda: start_run(site.layout))}


def main() -> None:
    module = AnsibleModule(SITE_ARGUMENTS)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
