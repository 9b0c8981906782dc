"""Fills in a host's data options from its recipe, or from its entry as a worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.forecast import after_groundwork, is_due
from flodl_modules.plugin_utils.recipe import recipe_of, recipe_options


def arguments(action: ClusterAction, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The module's arguments, from the file and a task's options. None where no data is asked for."""
    join, worker = recipe_of(action), action.host.worker if action.has_file else None
    options = recipe_options(
        action,
        given,
        data_path=worker.data_path if worker else join and join.data_path,
        data_source=join and join.data_source,
    )
    asked = options.get("data_path") or options.get("data_source") or options.get("state") == "absent"
    return options if asked else None


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        options = arguments(self, self._task.args)
        if options is None:
            return {"skipped": True, "msg": "No data is asked for."}
        if self._task.check_mode and is_due(self.name, ["access"]):
            options["awaited"] = True
        unmounted = {"changed": True, "steps": [f"mount {options.get('data_source')}"]}
        return self.warn(
            after_groundwork(self._task, self.name, lambda: self.call("data", **options), unmounted)
        )
