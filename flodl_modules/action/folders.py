"""Has root create the folders that the plan found closed to the service's user."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "folders"

    def act(self) -> dict[str, Any]:
        paths = self._task.args.get("paths") or self.work.get("folders")
        if not paths:
            return {}
        return {**self.on_site(paths=list(paths)), "steps": [f"create {path}" for path in paths]}
