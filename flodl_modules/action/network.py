"""Puts a host on the private network, and says whether the hosts have yet to call each other across it."""

from __future__ import annotations

import json
from typing import Any

from flodl_deploy.planning.network import network_settings
from flodl_deploy.probe.needs import awaits_network
from flodl_modules.module_utils.network.install import UNCONNECTED
from flodl_modules.module_utils.network.settings import secret_of
from flodl_modules.plugin_utils.cluster_token import cluster_token
from flodl_modules.plugin_utils.site_action import SiteAction


def network_options(action: SiteAction, token: str) -> dict[str, Any]:
    """The module's options for a token: the run's, or after a rollback the old one."""
    cluster, name = action.cluster, action.name
    return {
        "settings": json.dumps(network_settings(cluster, name)),
        "secret": secret_of(token),
        "others": [host.name for host in cluster.hosts if host.name != name],
        "limited": bool(action.fact(name, "flodl_file")["outside"]),
        "stall_timeout": cluster.stall_timeout,
    }


class ActionModule(SiteAction):
    MODULE = "network"

    def act(self) -> dict[str, Any]:
        if self._task.args.get("state", "present") != "present" or not self.has_file:
            return self.on_site()
        if self.cluster.network is None:
            return {}
        reports = [self.fact(name, "flodl_report") for name in self.variables["ansible_play_hosts"]]
        unproven = any(awaits_network(report) for report in reports if report)
        if unproven and not self._task.check_mode:
            self.say("joining the private network")
        result = self.on_site(
            **network_options(self, cluster_token(self.cluster, self.variables, self._loader))
        )
        # Another host's repair may be all that these take.
        if self._task.check_mode and result["steps"] == [UNCONNECTED]:
            result.update(
                changed=False, steps=[], doubts=["it is not connected to the private network's hub"]
            )
        elif self._task.check_mode and unproven and not result["steps"]:
            result["doubts"] = ["not all hosts reach each other across the private network"]
        return {**result, "unproven": unproven}
