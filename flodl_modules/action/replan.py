"""Plans again without the weight files that have turned out to be damaged, so that this run replaces them."""

from __future__ import annotations

from typing import Any

from flodl_modules.module_utils.install.weights import without_damaged

from . import plan


class ActionModule(plan.ActionModule):
    def act(self) -> dict[str, Any]:
        first = dict(self.fact(self.name, "flodl_plan"))
        return dict(self.make_plan()) if any(map(self._damaged, first["checking"])) else first

    def fact(self, host: str, name: str) -> Any:
        value = super().fact(host, name)
        if name != "flodl_survey" or not (damaged := self._damaged(host)):
            return value
        nodes = {port: without_damaged(node, damaged.get(port, ())) for port, node in value["nodes"].items()}
        return {**value, "nodes": nodes}

    def _damaged(self, host: str) -> dict[str, list[str]]:
        return dict((super().fact(host, "flodl_weights_check") or {}).get("damaged", {}))
