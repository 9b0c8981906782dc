"""Install and pin the GPU vendors' drivers."""

from __future__ import annotations

DOCUMENTATION = r"""
module: drivers
short_description: Install and pin the GPU vendors' drivers
description:
  - A part of the role C(flodl.cluster.drivers), which takes its options from C(deploy.drivers).
  - Changes nothing while a job runs on the host, lets no agent begin one meanwhile, and never reboots it.
extends_documentation_fragment: flodl.cluster.site
options:
  vendors:
    description: The settings of V(nvidia) and V(amd) as in the file, each C(key) as its text.
    type: dict
    default: {}
  baking:
    description: Whether the host becomes an image. Its driver is then installed, and not loaded.
    type: bool
    default: false
  rebooting:
    description: Whether the host is rebooted next, if it needs that. Its agents then join no job until then.
    type: bool
    default: false
  stall:
    description: Seconds that the package manager, or another that holds its lock, may make no progress.
    type: float
    default: 120
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Install the drivers that the cluster file asks for
  ansible.builtin.import_role:
    name: flodl.cluster.drivers
"""

RETURN = r"""
steps:
  description: What has changed, or in check mode would.
  returned: success
  type: list
reboot:
  description: Whether only a reboot loads the driver.
  returned: success
  type: bool
job:
  description: The job of ours that runs on the host, in words.
  returned: success
  type: str
controls:
  description: Whether a controller of ours runs there.
  returned: success
  type: bool
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.agent.activity import controlled_job, gpu_program, running_job, runs_controller
from ..module_utils.base.entry import finish
from ..module_utils.base.isolate import isolated
from ..module_utils.base.machine import identity
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.drivers.ensure import boot_id, ensure_drivers
from ..module_utils.drivers.recipes import DriverSettings

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "vendors": {"type": "dict", "default": {}},
    "baking": {"type": "bool", "default": False},
    "rebooting": {"type": "bool", "default": False},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site, given = Site.of(module), module.params
    by_vendor = {vendor: DriverSettings(**settings) for vendor, settings in given["vendors"].items()}
    job, controls = site.do(lambda: (running_job(site.layout), runs_controller(site.layout)))
    options = {name: given[name] for name in ("baking", "rebooting", "stall")}

    def job_now() -> str | None:
        """Asked anew, as the agents have been held since."""
        ours = site.do(
            lambda: running_job(site.layout) or (given["rebooting"] and controlled_job(site.layout))
        )
        return ours or gpu_program()

    # In a session of its own it has no terminal to ask on, and a dropped connection does not interrupt it.
    result = isolated(lambda: vars(ensure_drivers(by_vendor, job_now, **options, check=module.check_mode)))
    host = {"job": job, "controls": controls, "boot": boot_id(), **site.do(lambda: identity(site.layout))}
    return {"changed": bool(result["steps"]), **result, **host}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
