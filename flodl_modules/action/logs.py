"""Reads a host's logs."""

from typing import Any

from flodl_modules.plugin_utils.fleet.deployed import DeployedAction


class ActionModule(DeployedAction):
    MODULE = "logs"

    def has_found(self, result: dict[str, Any]) -> bool:
        return bool(result["logs"])
