"""Sends a host its wheels, and has it build the environment."""

from __future__ import annotations

from typing import Any

from flodl_deploy.supply.requirements import Needs
from flodl_modules.plugin_utils.action import plain
from flodl_modules.plugin_utils.site_action import SiteAction, build_environment


class ActionModule(SiteAction):
    MODULE = "environment"

    def act(self) -> dict[str, Any]:
        if "recipe" in self._task.args:
            return self.on_site()
        wanted = self.work.get("environment")
        if not wanted:
            return {}
        due = {"changed": True, "steps": self.work["steps"]["environment"]}
        if self._task.check_mode:
            return due
        return due | build_environment(self, Needs(**wanted), self.site_options | plain(self._task.args))
