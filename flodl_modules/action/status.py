"""Asks a host of floDl's workload how it stands."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "status"

    def act(self) -> dict[str, Any]:
        if self.has_file and (self.host.worker or not self.host.join):
            return {"skipped": True, "msg": "This host has no agent: floDl's launcher starts it."}
        return self.on_site()
