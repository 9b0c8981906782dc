"""Removes the control node's records of a cluster, once no host has any of it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from flodl_deploy.fleet.roster import GONE
from flodl_deploy.records import Records
from flodl_modules.module_utils.base.files import remove
from flodl_modules.plugin_utils.fleet.copies import RosterAction


class ActionModule(RosterAction):
    def act(self) -> dict[str, Any]:
        self.remove_purged()
        purged, roster = set(self.variables["ansible_play_hosts"]), self.local_roster.roster
        everyone = [*(host.name for host in self.cluster.hosts), *self.variables["ansible_play_hosts_all"]]
        formers = {one.former for one in roster} - {"", *(one.former for one in roster if one.state != GONE)}
        names = [self.cluster.name, *sorted(formers)] if purged.issuperset(everyone) else []
        folders = [Records.of(replace(self.cluster, name=name)).folder for name in names]
        folders = [folder for folder in folders if folder.exists()]
        for folder in [] if self._task.check_mode else folders:
            remove(folder)
            with contextlib.suppress(OSError):
                for parent in folder.parents[:3]:
                    parent.rmdir()
        return {"changed": bool(folders), "steps": [f"remove {folder}" for folder in folders]}
