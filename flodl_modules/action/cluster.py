"""Reads the cluster file, for a host of the user's own inventory its connection settings above all."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from ..plugin_utils.action import ClusterAction
from ..plugin_utils.connection import missing_from


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        if not self.has_file:
            return {"settings": [], "outside": [], "workload": None, "hub": None}
        playing = self.variables["ansible_play_hosts_all"]
        if self.name == playing[0]:
            for notice in self.cluster.notices:
                Display().warning(str(notice))
        known = [host for host in self.cluster.hosts if host.name in self.variables["hostvars"]]
        outside = [host.name for host in known if host.name not in playing]
        settings = []
        for host in [
            self.host,
            *(host for host in known if host.name in outside and self.name == playing[0]),
        ]:
            theirs = self.variables["hostvars"][host.name]
            missing = missing_from(theirs, self.cluster, host)
            if "flodl_become" in theirs:
                missing["ansible_become"] = host.become
            settings += [{"host": host.name, "name": name, "value": value} for name, value in missing.items()]
        hub = self.cluster.controller.host if self.cluster.network and self.cluster.controller else None
        return {"settings": settings, "outside": outside, "workload": self.cluster.workload, "hub": hub}
