"""Fills in a host's data options from its recipe, or from its entry as a worker."""

from __future__ import annotations

from typing import Any

from flodl_modules.plugin_utils.forecast import after_groundwork, is_due
from flodl_modules.plugin_utils.recipe_action import RecipeAction


class ActionModule(RecipeAction):
    def act(self) -> dict[str, Any]:
        join, worker = self.join, self.host.worker if self.has_file else None
        options = self.options(
            data_path=worker.data_path if worker else join and join.data_path,
            data_source=join and join.data_source,
        )
        if not (options.get("data_path") or options.get("data_source") or options.get("state") == "absent"):
            return {"skipped": True, "msg": "No data is asked for."}
        if self._task.check_mode and is_due(self.name, ["access"]):
            options["awaited"] = True
        unmounted = {"changed": True, "steps": [f"mount {options.get('data_source')}"]}
        return self.warn(
            after_groundwork(self._task, self.name, lambda: self.call("data", **options), unmounted)
        )
