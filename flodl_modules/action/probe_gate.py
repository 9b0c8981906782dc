"""Fails a red host. A task that fails sets no fact, so this is apart from the one that sets the report."""

from __future__ import annotations

from typing import Any

from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.probe_verdict import require_ready


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        report = plain(self.variables["ansible_facts"]["flodl_report"])
        before_deploy = bool(self._task.args.get("before_deploy") and self.has_file)
        require_ready(
            self, report, before_deploy=before_deploy, spare_dead=bool(self._task.args.get("spare_dead"))
        )
        return {}
