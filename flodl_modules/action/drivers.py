"""Has a host install the GPU drivers that the cluster file asks for."""

from __future__ import annotations

import contextlib
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.planning.skipping import skipping
from flodl_modules.module_utils.base.findings import WARNING, Finding, Refusal
from flodl_modules.module_utils.base.machine import wrong_machine
from flodl_modules.plugin_utils.action import plain
from flodl_modules.plugin_utils.deadline import deadline
from flodl_modules.plugin_utils.fleet.copies import RosterAction, is_named

LEFT_TO_THE_PROBE = ("unreachable", "no-python", "sudo-failed")
NOTHING: dict[str, Any] = {"steps": [], "reboot": False}


class ActionModule(RosterAction):
    TASK_OPTIONS = ()

    def act(self) -> dict[str, Any]:
        if self.cluster.drivers is None:
            return NOTHING
        looks_ahead = self._task.changed_when == [False]
        try:
            result = self.converge()
        except Refusal as refusal:
            fault = refusal.findings[0]
            if looks_ahead and fault.code in LEFT_TO_THE_PROBE:
                return NOTHING
            if self.host.optional and not self._is_baking:
                Display().warning(str(skipping(self.name, fault)))
                return NOTHING
            raise
        due = result["steps"] or result["reboot"]
        forgotten = is_named(self.name, plain(self.variables.get("flodl_forget") or []))
        if looks_ahead and due and not forgotten and self.disputed(self.name, result):
            raise wrong_machine([self.name], "up")
        for finding in map(Finding.from_json, result["findings"] if not (looks_ahead and due) else ()):
            Display().warning(f"{self.name}: {finding}") if finding.severity == WARNING else self.say(
                str(finding)
            )
        if looks_ahead and due:
            self.say(f"needs to {', '.join([*result['steps'], *['reboot'] * result['reboot']])}")
        return result

    @property
    def _is_baking(self) -> bool:
        return "flodl_baking" in self.variables

    def converge(self, *, rebooting: bool = False) -> dict[str, Any]:
        """Run the module. To look takes a bounded time, and to install as long as it makes progress."""
        assert self.cluster.drivers
        stall, vendors = self.cluster.stall_timeout, self.cluster.drivers.vendors
        with deadline(stall, self.name) if self._task.check_mode else contextlib.nullcontext():
            options = {"vendors": vendors, "baking": self._is_baking, "rebooting": rebooting, "stall": stall}
            return self.call("drivers", **self.site_options, **options)
