"""Reads the cluster file, for hosts of the user's own inventory its connection settings above all."""

from __future__ import annotations

import json
from collections import ChainMap
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.config.support import require_ssh_config
from flodl_deploy.config.workloads import NO_WORKLOAD, Traits
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.connection import login_of, missing_from

MAY_HOLD_SECRETS = ("flodl_env", "flodl_join")


def _workload(traits: Traits) -> dict[str, Any]:
    return {
        "workload": traits.name,
        "trains": traits.trains,
        "serves": traits.serves,
        "parts": list(traits.parts),
    }


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        if not self.has_file:
            return {"settings": [], "outside": [], "hub": None, **_workload(NO_WORKLOAD)}
        if any(host.ssh for host in self.cluster.hosts):
            require_ssh_config(self.cluster)
        for notice in self.cluster.notices:
            Display().warning(str(notice))
        known = [host for host in self.cluster.hosts if host.name in self.variables["hostvars"]]
        playing = set(self.variables["ansible_play_hosts_all"])
        settings, logins = [], {}
        for host in known:
            theirs = self.variables["hostvars"][host.name]
            missing = missing_from(theirs, self.cluster, host)
            if "flodl_become" in theirs:
                missing["ansible_become"] = host.become
            logins[host.name] = login_of(ChainMap(missing, theirs))
            settings += [{"host": host.name, "name": name, "value": value} for name, value in missing.items()]
        shared = {
            name: {key: value for key, value in theirs.items() if key not in MAY_HOLD_SECRETS}
            for name, theirs in self.overrides.items()
        }
        return {
            "settings": settings,
            "outside": [host.name for host in known if host.name not in playing],
            **_workload(self.cluster.traits),
            "hub": self.cluster.controller.host if self.cluster.network and self.cluster.controller else None,
            "path": self.config_path,
            "overrides": json.dumps(shared),
            "logins": json.dumps(logins),
        }
