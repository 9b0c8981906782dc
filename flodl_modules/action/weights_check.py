"""Has a host read the weight files that the plan names, before anything is sent or restarted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_deploy.supply.models.source import Source
from flodl_modules.module_utils.install.release import pipelines_in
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
        damaged: dict[str, list[str]] = {}
        for position, deployed in enumerate(pipelines_in(self.work["manifest"])):
            nodes = [
                {**node, "wrong": self._sent_damaged(node["unproven"], position)}
                for node in due
                if node["pipeline"] == position
            ]
            if nodes:
                signature, stall = deployed["model"]["signature"], self.cluster.stall_timeout
                found = self.on_site(nodes=nodes, signature=signature, stall=stall)["damaged"]
                damaged |= {port: [*damaged.get(port, ()), *names] for port, names in found.items()}
        return {"damaged": damaged}

    def _sent_damaged(self, unproven: Mapping[str, str], position: int) -> list[str]:
        """Among the files that an older release delivered, by their hashes then."""
        if not unproven or self._task.check_mode:
            return []
        source = Source.of_plan(self.cluster, self.say, self.pipeline_at(position))[0]
        return source.sent_damaged(unproven, self.say)
