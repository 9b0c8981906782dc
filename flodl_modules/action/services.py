"""Starts the planned release's services on a host, or removes them."""

from __future__ import annotations

from typing import Any

from flodl_modules.module_utils.base.files import canonical
from flodl_modules.module_utils.install.release import CONTROLLER
from flodl_modules.plugin_utils.reach import keep_access
from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "services"

    def on_site(self, **arguments: Any) -> dict[str, Any]:
        return self.warn(super().on_site(**arguments))

    def act(self) -> dict[str, Any]:
        if self._task.args.get("state") == "absent" or "release" in self._task.args:
            return self.on_site()
        force, check, stall = self.plan["force"], self._task.check_mode, self.cluster.stall_timeout
        if not check:
            self.say("starting the services" if self.work else "stopping the services")
        if not self.work:
            return self.on_site(state="idle", force=force)
        manifest = canonical(self.work["manifest"]) if check else None
        result = self.on_site(release=self.work["release"], manifest=manifest, force=force, stall=stall)
        if CONTROLLER in self.work["manifest"]["services"] and not check:
            if self.name not in self.plan.get("controllers", [])[1:]:  # once, and not by both at a time
                keep_access(self, unproven=True)  # now, as a new token holds even if the run is interrupted
            if self.plan["fallback"]["first"] and not self.plan["keeps_controller"]:
                # No other host restarts for a controller that cannot start.
                self.call("wait", **self.site_options, until="started", stall=stall)
        return result
