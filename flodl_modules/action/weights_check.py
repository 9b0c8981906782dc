"""Has a host read the weight files that the plan names, before anything is sent or restarted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_deploy.supply.models.source import Source
from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "weights_check"

    def act(self) -> dict[str, Any]:
        if "nodes" in self._task.args:
            return self.on_site()
        due = self.plan["checking"].get(self.name)
        if not due:
            return {"damaged": {}}
        self.say("checking the weights")
        nodes = [{**node, "wrong": self._sent_damaged(node["unproven"])} for node in due]
        signature = self.work["manifest"]["model"]["signature"]
        return self.on_site(nodes=nodes, signature=signature, stall=self.cluster.stall_timeout)

    def _sent_damaged(self, unproven: Mapping[str, str]) -> list[str]:
        """Among the files that an older release delivered, by their hashes then."""
        if not unproven or self._task.check_mode:
            return []
        source = Source.open(self.cluster, self.say, self.plan["model"]["commit"])
        return source.sent_damaged(unproven, self.say)
