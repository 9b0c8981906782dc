"""The hosts that a play must cover.

Ansible exits 0 when no host matches. A guard task would be skipped with the play, and the `hosts` keyword
never is.
"""

from __future__ import annotations

DOCUMENTATION = r"""
name: hosts
short_description: The cluster's hosts, for a play's C(hosts) keyword
description:
  - Returns the names of the cluster file's hosts, or of the inventory's where the file names none.
  - Ends the run when the play would cover no host, when the inventory lacks a host of the file, or when
    another inventory plugin has claimed the file. Ansible itself exits 0 in each of these cases.
options:
  file_required:
    description: Whether a run without a cluster file is an error.
    type: bool
    default: true
  builders:
    description: Return the hosts to bake into an image, which the file need not name.
    type: bool
    default: false
  drivers:
    description: Return a pattern that matches no host unless the file has C(deploy.drivers).
    type: bool
    default: false
  after_drivers:
    description: Return such a pattern in check mode, if an earlier play would have changed a GPU driver.
    type: bool
    default: false
"""

EXAMPLES = r"""
- name: Probe the cluster
  hosts: "{{ query('flodl.cluster.hosts') }}"
  roles: [flodl.cluster.probe]
"""

RETURN = r"""
_list:
  description: Host names.
  type: list
  elements: str
"""

import gc
from pathlib import Path
from typing import Any

from ansible import constants, context
from ansible.inventory.manager import InventoryManager
from ansible.plugins.lookup import LookupBase

from flodl_deploy.config import looks_like_cluster_file
from flodl_deploy.config.farm import HOSTS_FIX
from flodl_deploy.image.design import builders
from flodl_deploy.lifetime import end_with_starter
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.plugin_utils.forecast import is_due
from flodl_modules.plugin_utils.source_file import GROUP, abort, cluster_at, config_path

POLL = 0.01
DRIVER_ACTIONS = ("drivers", "drivers_reboot")


class LookupModule(LookupBase):
    def run(self, terms: list[str], variables: Any = None, **options: Any) -> list[str]:
        end_with_starter()
        self.set_options(direct=options)
        if context.CLIARGS.get("syntax"):
            return ["localhost"]
        _poll_less()
        gc.freeze()  # what is loaded by now lasts for the run, so no collection need walk it
        try:
            groups = {
                str(group): [str(host) for host in hosts] for group, hosts in variables["groups"].items()
            }
            sources = map(Path, variables.get("ansible_inventory_sources") or [])
            files = [
                str(source) for source in sources if source.is_file() and looks_like_cluster_file(source)
            ]
            if files and GROUP not in groups:
                raise _plugin_not_enabled(files[0])
            path = config_path(variables, self._templar) or next(reversed(files), None)
            if self.get_option("drivers") and not (path and cluster_at(path).drivers):
                return ["!all"]
            names = self._names(path, groups)
            self._check_limit(names, groups)
        except Refusal as refusal:
            abort(refusal)
        if self.get_option("after_drivers") and any(is_due(name, DRIVER_ACTIONS) for name in names):
            return ["!all"]
        return names

    def _names(self, path: str | None, groups: dict[str, list[str]]) -> list[str]:
        if path is None and self.get_option("file_required"):
            fix = "Pass the file as the inventory (-i FILE), or name it with -e flodl_config=FILE."
            raise refuse("no-cluster-file", "This run has no cluster file.", fix, permanent=True)
        if path and self.get_option("builders"):
            return builders(cluster_at(path), groups["all"], limited=bool(context.CLIARGS.get("subset")))
        names = [host.name for host in cluster_at(path).hosts] if path else []
        absent = [name for name in names if name not in groups["all"] and name != "localhost"]
        if absent:
            cause = f"The inventory lacks {', '.join(absent)}, which {path} names."
            fix = "List each host under the name that the file gives it, or add the file as an inventory too."
            raise refuse("host-not-in-inventory", cause, fix, permanent=True)
        if not names and not groups["all"]:
            fix = "Name hosts in the cluster file, or pass an inventory with -i."
            fix = HOSTS_FIX if path and cluster_at(path).farm else fix
            raise refuse("no-hosts", "No host matched: the run has none.", fix, permanent=True)
        open_ended = not path or cluster_at(path).takes_inventory
        return list(dict.fromkeys([*names, *groups["all"]])) if open_ended else names

    def _check_limit(self, names: list[str], groups: dict[str, list[str]]) -> None:
        limit = context.CLIARGS.get("subset")
        if not limit:
            return
        inventory = InventoryManager(self._loader, parse=False)
        for group, hosts in groups.items():
            inventory.add_group(group)
            for host in hosts:
                inventory.add_host(host, group)
        inventory.subset(limit)
        if not inventory.get_hosts(names):
            cause = f"No host matched: --limit {limit} selects none of {', '.join(names)}."
            raise refuse("no-hosts", cause, "Give --limit a host or a group of this cluster.", permanent=True)


def _poll_less() -> None:
    """At Ansible's 1 ms, the free strategy keeps a core busy while hosts work. No variable can set this."""
    if constants.config.get_config_value_and_origin("DEFAULT_INTERNAL_POLL_INTERVAL")[1] == "default":
        constants.DEFAULT_INTERNAL_POLL_INTERVAL = POLL


def _plugin_not_enabled(file: str) -> Refusal:
    return refuse(
        "plugin-not-enabled",
        f"Ansible read {file} as an ordinary inventory: the plugin flodl.cluster.fdl is not enabled.",
        "Run beside the ansible.cfg that `fdl-deploy init` writes, or export "
        "ANSIBLE_INVENTORY_ENABLED=flodl.cluster.fdl,host_list,script,auto,yaml,ini,toml",
        permanent=True,
    )
