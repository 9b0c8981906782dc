"""Stops or purges one host. What there is to remove, and at which far ends, is on the host's own record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.access.lines import left_behind
from flodl_deploy.fleet.roster import PRESENT, LocalRoster, Roster
from flodl_deploy.planning.skipping import skipping
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.install.release import CONTROLLER
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.fleet.entries import head_of
from flodl_modules.plugin_utils.recipe import ends_of


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        given = plain(self._task.args)
        stopped, grants = given.pop("stopped", {}), given.pop("grants", [])
        host = self.cluster.host(self.name) if self.has_file else None
        options = {"host": self.name, "user": None}
        if self.has_file:
            others = [one.name for one in self.cluster.hosts if one.name != given.get("host", self.name)]
            options = {**options, "cluster": self.cluster.name, "others": plain(others)}
        options |= {"home": host.home, "user": host.user} if host else {}
        departed = {} if given.keys() & {"cluster", "host"} else self.variables.get("flodl_departed", {})
        options |= {"expect": plain(departed.get("expected", {}).get(self.name, [])), **given}
        try:
            result = self.call("teardown", **options)
        except Refusal as refusal:
            fault = refusal.findings[0]
            if not (host and host.optional and fault.code in ("unreachable", "no-python")):
                raise
            Display().warning(str(skipping(self.name, fault)))
            return {"left_out": True}
        unstopped = departed.get("unstopped", {}).get(self.name)
        if unstopped and result["absent"]:  # or only the login has changed, and this call has stopped it
            raise Refusal([Finding.from_json(plain(unstopped))])
        neighbours: list[Mapping[str, Any]] = result["neighbours"] if host else []
        if twin := next(filter(self._may_be_ours, neighbours), None):
            doubt = self._still_running(twin)
            return {"failed": True, "msg": str(doubt), "refusal": doubt.to_json(), "absent": result["absent"]}
        withdrawn = [f"remove our keys at {_login(one['item'])}" for one in grants if one["changed"]]
        steps = list(dict.fromkeys([*stopped.get("steps", ()), *withdrawn, *result["steps"]]))
        return self.warn(
            {
                "changed": result["changed"],
                "steps": steps,
                "stays": result["stays"],
                "absent": stopped.get("absent", result["absent"]),
                "neighbours": stopped.get("neighbours", [_described(one) for one in neighbours]),
                "ends": ends_of(self, result["far_lines"], str(options["cluster"]), str(options["host"])),
                "findings": [
                    *result.get("findings", ()),
                    *(left_behind(one).to_json() for one in grants if one["failure"]),
                ],
            }
        )

    def _may_be_ours(self, other: Mapping[str, Any]) -> bool:
        """Whether a cluster that runs here may be this file's, deployed under another name, home or user."""
        if other["hidden"]:
            controls = self.cluster.controller_on(self.name)
            return bool(
                controls and other["cluster"] == self.cluster.name and CONTROLLER in other["services"]
            )
        local = LocalRoster(self.cluster, plain(self.variables.get("ansible_inventory_sources") or []))
        present, head = (
            Roster.parse(other["roster"], self.name).having(PRESENT),
            head_of(self.cluster, self.host),
        )
        return any(entry.head == head and not local.is_another_files(entry) for entry in present)

    def _still_running(self, other: Mapping[str, Any]) -> Refusal:
        cause = (
            f"Nothing of {self.cluster.name} is where the file says on {self.name}, "
            f"but {_described(other)} runs there with this file's controller."
        )
        fix = (
            "If that is this cluster, set deploy.name, deploy.user and deploy.home or FLODL_HOME "
            "as they were for the deploy. Then run this again."
        )
        return refuse("still-running", cause, fix, permanent=True)


def _described(other: Mapping[str, Any]) -> str:
    return "".join(filter(str.isprintable, f"the cluster {other['cluster']} under {other['home']}"))


def _login(end: Mapping[str, Any]) -> str:
    return f"{end['user']}@{end['host']}"
