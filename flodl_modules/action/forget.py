"""Removes the control node's records of a cluster, once no host has any of it."""

from __future__ import annotations

import contextlib
from typing import Any

from ..module_utils.files import remove
from ..plugin_utils.control import Records
from ..plugin_utils.fleet.copies import RosterAction


class ActionModule(RosterAction):
    def act(self) -> dict[str, Any]:
        self.strike_off()
        folder, purged = Records.of(self.cluster).folder, set(self.variables["ansible_play_hosts"])
        everyone = [*(host.name for host in self.cluster.hosts), *self.variables["ansible_play_hosts_all"]]
        if not folder.exists() or not purged.issuperset(everyone):
            return {"steps": []}
        if not self._task.check_mode:
            remove(folder)
            with contextlib.suppress(OSError):
                for parent in folder.parents[:3]:
                    parent.rmdir()
        return {"changed": True, "steps": [f"remove {folder}"]}
