"""Waits on a training host for floDl's launcher."""

from __future__ import annotations

from typing import Any

from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "admission"

    def act(self) -> dict[str, Any]:
        if not self.has_file:
            return self.on_site()
        return self.on_site(until=self.cluster.until, stall=self.cluster.stall_timeout)
