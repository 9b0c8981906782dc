"""A deploy's survey of a host, for the probe: it changes nothing, and returns what it would refuse."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from flodl_deploy.config import Cluster
from flodl_deploy.planning.skipping import skipping
from flodl_deploy.probe.needs import Options
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.records import Report
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.cluster_token import cluster_token
from flodl_modules.plugin_utils.forecast import GROUNDWORK, lacks_groundwork

from . import survey
from .network import network_options


def options_of(action: ClusterAction) -> Options:
    return Options(**json.loads(action.variables["flodl_probe_survey"]["kept"])["options"])


def parts_of(cluster: Cluster, options: Options) -> list[str]:
    """The workload's parts, less those whose place in the file an option of the probe has taken."""
    waived = {
        "data": options.skip_mount or options.data_path,
        "libtorch": options.skip_libtorch or options.libtorch_path,
    }
    return [part for part in cluster.traits.parts if not waived.get(part)]


class ActionModule(survey.ActionModule):
    """`stopped` marks a host at which a deploy would stop before it plans."""

    follows_probe = True

    def act(self) -> dict[str, Any]:
        self._task.check_mode = True
        # In check mode, a token that is taken over from a host ends with the run.
        self.variables = {**self.variables, "ansible_check_mode": True}
        if self._task.delegate_to:
            return self.look()
        if self._report is None:
            stop = Finding.from_json(json.loads(self.variables["flodl_probe_verdict"]["stop"]))
            return (
                {"left_out": skipping(self.name, stop).to_json()} if self.host.optional else {"stopped": True}
            )
        try:
            found = self.look()
        except Refusal as refusal:
            return {"stopped": True, "refusals": list(map(Finding.to_json, _with_log(refusal)))}
        if "left_out" in found:
            return {**found, "refusals": [found["left_out"]]}
        refusals = [*self._of_network(found), *self._of_parts()]
        return {**found, "refusals": [one.to_json() for refusal in refusals for one in _with_log(refusal)]}

    @cached_property
    def _report(self) -> Report | None:
        """Green wherever a deploy would go on, so that it is asked about its parts. Else None."""
        stop = json.loads(self.variables["flodl_probe_verdict"]["stop"])
        return None if stop else cast(Report, {"ready": True, "findings": []})

    def _parts(self) -> list[str]:
        return parts_of(self.cluster, options_of(self))

    def _of_parts(self) -> Iterator[Refusal]:
        """Each part's refusal, unless an earlier part is about to provide what it lacks."""
        join, questions = self.host.join, self.questions
        due = {"data"} if join and join.data_source and "data" not in questions.parts else set()
        over_ssh = join and join.source and join.source.from_.startswith(("rsync:", "git+ssh:"))
        for part in questions.parts:
            refusal = questions.refusals.get(part)
            helping = due.intersection(GROUNDWORK if over_ssh or part == "data" else ["data"])
            if refusal and not (helping and lacks_groundwork(refusal)):
                yield refusal
            if part in questions.changing or refusal:
                due.add(part)

    def _of_network(self, found: dict[str, Any]) -> Iterator[Refusal]:
        """Only a host that is on a private network can refuse a new one."""
        if self.cluster.network and found["network"]:
            try:
                token = cluster_token(self.cluster, self.variables, self._loader)
                self.call("network", **self.site_options, **network_options(self, token))
            except Refusal as refusal:
                yield refusal


def _with_log(refusal: Refusal) -> list[Finding]:
    """A report has no place for a log, so its last line joins the cause."""
    last = refusal.log.strip().rpartition("\n")[2]
    return [replace(one, cause=f"{one.cause} {last}".strip()) for one in refusal.findings]
