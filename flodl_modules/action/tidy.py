"""Removes what a host no longer needs."""

from __future__ import annotations

from typing import Any

from flodl_modules.plugin_utils.forecast import noted
from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "tidy"

    def act(self) -> dict[str, Any]:
        result = self.on_site()
        changed = result["changed"] or (self._task.check_mode and self._would_free())
        steps = ["remove what it no longer needs"] if changed else []
        return {"changed": changed, "steps": steps, "saved": result["saved"]}

    def _would_free(self) -> bool:
        """Whether the switch that check mode left out would leave a release or a libtorch unused."""
        if "flodl_plan" not in self.variables or not self.work:
            return False
        restarts, services = noted(self.name, "restarts"), self.work["manifest"]["services"]
        stays = self.survey["training"] and not self.plan["force"]
        libtorch = self.fact(self.name, "flodl_libtorch_result") or {}
        if self.survey["good"] and not stays and "wants" in libtorch:
            return True
        used = {
            status.get("release")
            for service, status in self.survey["agents"].items()
            if service in services and service not in restarts
        }
        return bool({*self.survey["releases"]} - {*used, self.work["release"]})
