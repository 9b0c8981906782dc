"""Starts the planned release's services on a host, or removes them."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "services"

    def act(self) -> dict[str, Any]:
        if self._task.args.get("state") == "absent" or "release" in self._task.args:
            return self.on_site()
        if self._task.check_mode:
            return {"changed": bool(self.work["activate"] if self.work else self.survey["installed"])}
        self.say("starting the services" if self.work else "stopping the services")
        return self.on_site(release=self.work["release"]) if self.work else self.on_site(state="absent")
