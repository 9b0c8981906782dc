"""Remove what the active release no longer needs."""

from __future__ import annotations

DOCUMENTATION = r"""
module: tidy
short_description: Remove what the active release no longer needs
description:
  - Records the active release as the last good one, so run it only once that has come up.
  - Removes older releases, environments, scripts and libtorch, and the layers that a new plan has moved.
  - Spares all that a running service or job uses, and sets aside each file that is not as we wrote it.
extends_documentation_fragment: flodl.cluster.site
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Tidy up
  flodl.cluster.tidy:
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed
saved:
  description: The files that were set aside, as they were not what we wrote.
  type: list
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.deploy.services import installed
from ..module_utils.deploy.written import saved_files, tidy
from ..module_utils.versions.good import settle


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    serves = bool(installed(site))
    site.do(lambda: settle(site.layout, serves=serves, check=module.check_mode))  # a record, and no change
    changed = site.do(lambda: tidy(site.layout, site.account, check=module.check_mode))
    return {"changed": changed, "saved": site.do(lambda: saved_files(site))}


def main() -> None:
    module = AnsibleModule(SITE_ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
