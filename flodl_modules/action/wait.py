"""Waits on a host for the controller's word, and notes it for the verdict."""

from __future__ import annotations

from typing import Any

from flodl_deploy.config.workloads import traits_of
from flodl_modules.module_utils.joining import awaited
from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "wait"

    def act(self) -> dict[str, Any]:
        until = self._task.args.get("until")
        if self._task.check_mode:
            return {}
        planned = "flodl_plan" in self.variables
        if until in ("held", "idle") and planned and self.work and not self.work["activate"]:
            return {}  # nothing restarts here
        if until == "idle" and planned and self.survey["agents"] and traits_of(self.plan["workload"]).serves:
            self.say("letting requests in flight finish")
        elif until in ("dialing", "joined") and planned and self.work.get("activate"):
            self.say("waiting for the controller to list it")
        drain = None
        if until == "held" and planned and self.name == self.plan["witness"] and not self.plan["force"]:
            drain = self.plan.get("replaced") or None
        if drain:
            self.say("letting the requests of the models that change finish")
        found = self.on_site(stall=self.cluster.stall_timeout if self.has_file else None, drain=drain)[
            "found"
        ]
        if until not in ("dialing", "joined"):
            return found or {}
        absent = {stage["host"] for stage in awaited(found)}
        return {"state": "joined" if found else "dialing", "absent": sorted(absent)}
