"""Gives a host of the user's own inventory the file's connection settings."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from ..plugin_utils.action import ClusterAction
from ..plugin_utils.connection import connection_variables, missing_from


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        if not self.has_file:
            return {}
        if self.name == self.variables["ansible_play_hosts_all"][0]:
            for notice in self.cluster.notices:
                Display().warning(str(notice))
        wanted = connection_variables(self.cluster, self.host)
        facts = missing_from(self.variables, wanted)
        if "flodl_become" in self.variables:
            facts["ansible_become"] = self.host.become
        return {"ansible_facts": facts}
