"""A deploy's plan, for the probe: it is made and thrown away, and what it refuses is laid on the hosts."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flodl_deploy.planning.records import HostPlan
from flodl_deploy.planning.skipping import SKIPPED
from flodl_deploy.supply.requirements import Needs
from flodl_deploy.supply.wheelhouses import Wheelhouses
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.plugin_utils.site_action import target_of

from . import plan, roster


class ActionModule(plan.ActionModule, roster.ActionModule):
    def act(self) -> dict[str, Any]:
        """`findings` has each host's as JSON text, and no host where a deploy would stop before it plans."""
        self._task.check_mode = True
        hosts = [str(name) for name in self.variables["ansible_play_hosts"]]
        surveys = {name: self.fact(name, "flodl_survey") for name in hosts}
        playing = [name for name in hosts if "left_out" not in surveys[name]]
        if any("stopped" in survey for survey in surveys.values()):
            return {"findings": "{}"}
        self.variables = {**self.variables, "ansible_play_hosts": playing, "ansible_check_mode": True}
        findings: list[Finding] = []
        try:
            findings.extend(self._skipped_or_refused())
        except Refusal as refusal:
            findings += [one for one in refusal.findings if one.code != SKIPPED]
        shares = Refusal(findings).by_host(hosts, playing or hosts)
        found: dict[str, Any] = {
            name: shares[name].to_json()["findings"] if name in shares else [] for name in hosts
        }
        return {"findings": json.dumps(found)}

    @property
    def scratch(self) -> Path | None:
        """A folder's hashes are kept, as by a deploy. A model on the hub must not be pinned to a commit."""
        folders = [Path(one.model).is_absolute() for one in self.cluster.pipelines]
        return None if folders and all(folders) else super().scratch

    def _skipped_or_refused(self) -> Iterator[Finding]:
        """A deploy's steps before its first change. Yields the warning on each host that it would skip."""
        made = self.make_plan()
        for finding in map(Finding.from_json, made["advice"]):
            if finding.code == SKIPPED and set(finding.hosts) <= set(self.variables["ansible_play_hosts"]):
                yield finding
        self.variables = {**self.variables, "flodl_plan": made, "flodl_agenda": {"preparing": {}, "dead": []}}
        self.update_roster("follow")
        self._require_wheels(made["hosts"])

    def _require_wheels(self, works: Mapping[str, HostPlan]) -> None:
        wheelhouses = Wheelhouses(self.cluster, self.say)
        for name, work in works.items() if self.cluster.supply.wheels else ():
            if work["environment"]:
                wheelhouses.require_wheels(target_of(self, name), Needs(**work["environment"]))
