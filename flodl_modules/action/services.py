"""Starts the planned release's services on a host, or removes them."""

from __future__ import annotations

from typing import Any

from ..module_utils.files import canonical
from ..module_utils.release import CONTROLLER
from ..plugin_utils.reach import keep_access
from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "services"

    def act(self) -> dict[str, Any]:
        if self._task.args.get("state") == "absent" or "release" in self._task.args:
            return self.on_site()
        if self._task.check_mode:
            if not self.work:
                return self.on_site(state="absent")
            return self.on_site(release=self.work["release"], manifest=canonical(self.work["manifest"]))
        self.say("starting the services" if self.work else "stopping the services")
        if not self.work:
            return self.on_site(state="absent")
        result = self.on_site(release=self.work["release"])
        if CONTROLLER in self.work["manifest"]["services"]:
            keep_access(self)  # now, as a new token holds even if the rest of the deploy fails
        return result
