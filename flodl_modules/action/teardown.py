"""Stops or purges one host. What there is to remove, and at which far ends, is on the host's own record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ansible.utils.display import Display

from ..module_utils.findings import Refusal
from ..plugin_utils.access.lines import left_behind
from ..plugin_utils.action import plain
from ..plugin_utils.probe.skipping import skipping
from ..plugin_utils.recipe_action import RecipeAction


class ActionModule(RecipeAction):
    def act(self) -> dict[str, Any]:
        given = plain(self._task.args)
        stopped, grants = given.pop("stopped", {}), given.pop("grants", [])
        host = self.cluster.host(self.name) if self.has_file else None
        options = {"host": self.name, "user": None}
        if self.has_file:
            others = [one.name for one in self.cluster.hosts if one.name != given.get("host", self.name)]
            options = {**options, "cluster": self.cluster.name, "others": plain(others)}
        options |= {"home": host.home, "user": host.user} if host else {}
        options |= given
        try:
            result = self.call("teardown", **options)
        except Refusal as refusal:
            fault = refusal.findings[0]
            if not (host and host.optional and fault.code in ("unreachable", "no-python")):
                raise
            Display().warning(str(skipping(self.name, fault)))
            return {"left_out": True}
        withdrawn = [f"remove our keys at {_login(one['item'])}" for one in grants if one["changed"]]
        steps = list(dict.fromkeys([*stopped.get("steps", ()), *withdrawn, *result["steps"]]))
        return self.warn(
            {
                "changed": result["changed"],
                "steps": steps,
                "stays": result["stays"],
                "absent": stopped.get("absent", result["absent"]),
                "ends": self.ends_of(result["far_lines"], str(options["cluster"]), str(options["host"])),
                "findings": [left_behind(one).to_json() for one in grants if one["failure"]],
            }
        )


def _login(end: Mapping[str, Any]) -> str:
    return f"{end['user']}@{end['host']}"
