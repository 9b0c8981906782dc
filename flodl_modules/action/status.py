"""Asks a host how it stands, where no controller of ours can say."""

from __future__ import annotations

from typing import Any

from flodl_modules.plugin_utils.fleet.deployed import DeployedAction


class ActionModule(DeployedAction):
    MODULE = "status"

    def has_found(self, result: dict[str, Any]) -> bool:
        return bool(result["standing"]["state"] != "stopped")

    def act(self) -> dict[str, Any]:
        if (
            self.has_file
            and not self.cluster.traits.is_standalone
            and (self.host.worker or not self.host.join)
        ):
            return {"skipped": True, "msg": "This host has no agent: floDl's launcher starts it."}
        return super().act()
