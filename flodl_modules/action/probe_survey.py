"""A deploy's survey of a host, for the probe: it changes nothing, and returns what it would refuse."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from flodl_deploy.planning.skipping import skipping
from flodl_deploy.probe.needs import Options
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.records import Report
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.forecast import GROUNDWORK, lacks_groundwork
from flodl_modules.plugin_utils.rehearsal import action_like

from . import network, survey


def options_of(action: ClusterAction) -> Options:
    return Options(**json.loads(action.variables["flodl_probe_survey"]["kept"])["options"])


class ActionModule(survey.ActionModule):
    """`stopped` marks a host at which a deploy would stop before it plans."""

    def act(self) -> dict[str, Any]:
        # In check mode, a token that is taken over from a host ends with the run.
        self.variables = {**self.variables, survey.EARLY: True, "ansible_check_mode": True}
        if self._task.delegate_to:
            return super().act()
        if self._report is None:
            stop = Finding.from_json(json.loads(self.variables["flodl_probe_verdict"]["stop"]))
            return (
                {"left_out": skipping(self.name, stop).to_json()} if self.host.optional else {"stopped": True}
            )
        try:
            found = super().act()
        except Refusal as refusal:
            return {"stopped": True, "refusals": list(map(Finding.to_json, _with_log(refusal)))}
        if "left_out" in found:
            return {**found, "refusals": [found["left_out"]]}
        refusals = [*self._of_network(found), *self._of_parts()]
        return {**found, "refusals": [one.to_json() for refusal in refusals for one in _with_log(refusal)]}

    @cached_property
    def options(self) -> Options:
        return options_of(self)

    @cached_property
    def _report(self) -> Report | None:
        """Green wherever a deploy would go on, so that its parts are rehearsed. Else None."""
        stop = json.loads(self.variables["flodl_probe_verdict"]["stop"])
        return None if stop else cast(Report, {"ready": True, "findings": []})

    def _parts(self) -> list[str]:
        """Less those whose place in the file an option of the probe has taken."""
        options = self.options
        waived = {
            "data": options.skip_mount or options.data_path,
            "libtorch": options.skip_libtorch or options.libtorch_path,
        }
        return [part for part in super()._parts() if not waived.get(part)]

    def _of_parts(self) -> Iterator[Refusal]:
        """Each part's refusal, unless an earlier part is about to provide what it lacks."""
        join = self.host.join
        due = {"data"} if join and join.data_source and "data" not in self._rehearsals else set()
        over_ssh = join and join.source and join.source.from_.startswith(("rsync:", "git+ssh:"))
        for part, rehearsal in self._rehearsals.items():
            helping = due.intersection(GROUNDWORK if over_ssh or part == "data" else ["data"])
            if rehearsal.refusal and not (helping and lacks_groundwork(rehearsal.refusal)):
                yield rehearsal.refusal
            if rehearsal.changes or rehearsal.refusal:
                due.add(part)

    def _of_network(self, found: dict[str, Any]) -> Iterator[Refusal]:
        """Only a host that is on a private network can refuse a new one."""
        if self.cluster.network and found["network"]:
            try:
                action_like(self, network.ActionModule, {}, check=True).act()
            except Refusal as refusal:
                yield refusal


def _with_log(refusal: Refusal) -> list[Finding]:
    """A report has no place for a log, so its last line joins the cause."""
    last = refusal.log.strip().rpartition("\n")[2]
    return [replace(one, cause=f"{one.cause} {last}".strip()) for one in refusal.findings]
