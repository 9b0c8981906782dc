"""Lists, once, what each host has to do, so that a host with nothing to do skips its roles."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from flodl_deploy.access.far_end import doubted_hosts
from flodl_deploy.agenda import agenda
from flodl_modules.module_utils.base.findings import WARNING, Finding
from flodl_modules.module_utils.base.records import Surveys
from flodl_modules.plugin_utils.probe_verdict import show_warnings
from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    def act(self) -> dict[str, Any]:
        playing = map(str, self.variables["ansible_play_hosts_all"])
        surveys: Surveys = {name: self.fact(name, "flodl_survey") for name in playing}
        ends = {name: survey["far_ends"] for name, survey in surveys.items() if survey.get("settled")}
        found = agenda(self.cluster, self.plan, surveys, doubted_hosts(self.cluster, ends))
        if self.cluster.traits.trains and not found["probes_again"]:
            self._show_warnings(list(ends))
        if awaited := [name for name in found["dead"] if name in found["needed"]]:
            limit = ",".join(["all", *(f"!{name}" for name in awaited)])
            cause = f"Without {', '.join(awaited)} the other hosts are prepared, and no service changes."
            fix = f"Bring it back, take it out of the file, or go on with --limit '{limit}'."
            Display().warning(str(Finding("host-awaited", cause, fix, WARNING)))
        needs_nothing = not (found["preparing"] or self.cluster.network)
        return {
            **found,
            "prepared": needs_nothing,
            "idle": needs_nothing and found["standing"].keys() == surveys.keys(),
        }

    def _show_warnings(self, hosts: list[str]) -> None:
        """The first probe of a training host keeps them back for the second, which this run does without."""
        for name in hosts if self.variables.get("flodl_probe_show_warnings", True) else ():
            report = self.variables["hostvars"][name]["ansible_facts"]["flodl_report"]
            show_warnings(name, map(Finding.from_json, report["findings"]))
