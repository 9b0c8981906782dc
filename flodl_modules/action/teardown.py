"""Stops or purges one host. What there is to remove, and at which far ends, is on the host's own record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ansible.utils.display import Display

from ..module_utils.address import join_address
from ..module_utils.findings import Refusal, refuse
from ..module_utils.remote import Remote, parse_ssh
from ..plugin_utils.access.lines import left_behind, line_end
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
                "ends": self._ends(result["far_lines"], str(options["cluster"]), str(options["host"])),
                "findings": [left_behind(one).to_json() for one in grants if one["failure"]],
            }
        )

    def _ends(self, lines: Sequence[Mapping[str, Any]], cluster: str, host: str) -> list[dict[str, Any]]:
        """A host could name any key, so a line goes only if it also ends in that host's own comment."""
        ends: dict[Remote, dict[str, Any]] = {}
        for line in lines:
            far = self._far(line)
            login = {"host": far.host, "user": far.user, "port": far.port, "via": self.inventory_host(far)}
            end = ends.setdefault(far, {**login, "lines": {}})
            end["lines"][line_end(line["key"], cluster, host, line["purpose"])] = ""
        return list(ends.values())

    def _far(self, line: Mapping[str, Any]) -> Remote:
        try:
            login = parse_ssh(f"{line['user']}@{join_address(line['host'], line['port'] or 22)}")
        except ValueError:
            cause = f"The record on {self.name} names a far end that is no ssh login: {_login(line)!r}."
            raise refuse("bad-value", cause, "Delete its far-line file in clusters/.installed/.") from None
        return Remote(login["target"], login["user"], login["port"] if line["port"] else None)


def _login(end: Mapping[str, Any]) -> str:
    return f"{end['user']}@{end['host']}"
