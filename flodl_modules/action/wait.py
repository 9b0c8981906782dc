"""Waits on a host for the controller's word, and notes it for the verdict."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "wait"

    def act(self) -> dict[str, Any]:
        until = self._task.args.get("until")
        if self._task.check_mode:
            return {}
        if until == "joined" and "flodl_plan" in self.variables and self.work.get("activate"):
            self.say("waiting for the controller to list it")
        found = self.on_site(stall=self.cluster.stall_timeout if self.has_file else None)["found"]
        if until == "joined":
            absent = sorted({stage["host"] for stage in found["stages"] if stage["state"] != "joined"})
            return {"state": "joined", "absent": absent}
        return found or {}
