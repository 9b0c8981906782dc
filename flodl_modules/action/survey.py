"""Surveys a host. Delegated, it looks at a host outside --limit, whose silence is no failure."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any, cast

from flodl_deploy.agenda import asks_origin, origin_seen
from flodl_deploy.planning.skipping import is_dead, reason_of, skipping
from flodl_deploy.probe.needs import Options, request_for
from flodl_deploy.workloads import workload_of
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import fingerprint
from flodl_modules.module_utils.base.records import Report, Survey
from flodl_modules.module_utils.install.release import TOKEN
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.cluster_token import given_token, records_of
from flodl_modules.plugin_utils.deadline import deadline
from flodl_modules.plugin_utils.rehearsal import Rehearsal
from flodl_modules.plugin_utils.site_action import SiteAction

from . import access, data, libtorch, packages, script, source

OUTSIDE_LIMIT = 90.0
ACTIONS: dict[str, Any] = {
    module.__name__.rpartition(".")[2]: module
    for module in (access, data, libtorch, packages, script, source)
}
ROLE_VARIABLES = (*(f"flodl_{part}_" for part in ACTIONS), "flodl_identity_file", "flodl_ssh_options")

EARLY = "flodl_surveys_early"  # set by a play whose only survey comes right after its only probe


def early_arguments(
    probing: ClusterAction, kind: type[ActionModule], *, check: bool, **given: Any
) -> dict[str, Any] | None:
    """What that survey will ask if the probe is green, so that the probe's call can answer it too."""
    green = {"ready": True, "findings": []}
    question = Rehearsal(kind, probing, check=check, _report=green, **given).question
    return question and question["arguments"]


class ActionModule(SiteAction):
    MODULE = "survey"

    def act(self) -> dict[str, Any]:
        if not self.has_file:
            return self.on_site()
        if self._task.delegate_to and not workload_of(self.cluster).has_controller:
            return {}  # floDl's hosts share no plan
        if not self._task.delegate_to:
            if self._report and is_dead(self._report):
                return {"dead": True}
            return self._survey_optional() if self.host.optional else dict(self._survey())
        try:
            request = request_for(self.cluster, self.host, Options(), dialled=None)
            with deadline(OUTSIDE_LIMIT, self.name):
                probe = self.call("probe", request=request) if self.cluster.pipeline else {"report": None}
                return {"report": probe["report"], **self._survey()}
        except Refusal as refusal:
            self.say(f"outside --limit and not surveyed: {refusal.findings[0].cause}")
            return {}

    def execute(self, module: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.variables.get(EARLY) and not self._task.delegate_to:
            answers = json.loads(self.variables["flodl_probe_survey"]["early"])
            if answer := answers.get(digest(arguments)):
                return dict(answer)
        return super().execute(module, arguments)

    @cached_property
    def _report(self) -> Report | None:
        """None for an image's builder, which is not probed: its report only describes the system."""
        report: Report | None = self.fact(self.name, "flodl_report")
        return report if report and "findings" in report else None

    def _survey_optional(self) -> dict[str, Any]:
        """A discovered host that has failed its probe, or fails now, answers with the reason."""
        if reason := reason_of(self._report):
            return {"left_out": reason.to_json()}
        try:
            return dict(self._survey())
        except Refusal as refusal:
            return {"left_out": skipping(self.name, refusal.findings[0]).to_json()}

    def _survey(self) -> Survey:
        nodes = [{"port": node.port, "ckpt_dir": node.ckpt_dir} for node in self.cluster.nodes_on(self.name)]
        controller, pipeline = self.cluster.controller, self.cluster.pipeline
        if controller and controller.host == self.name and pipeline and pipeline.serve_weights:
            nodes.append({"port": controller.port, "ckpt_dir": ""})
        rehearsals = self._rehearsals
        asking = [rehearsal for rehearsal in rehearsals.values() if rehearsal.question]
        questions = [rehearsal.question for rehearsal in asking]
        survey = cast(Survey, self.on_site(nodes=nodes, questions=questions, **self._glance()))
        answers = dict(zip(asking, survey.pop("answers"), strict=True))
        if rehearsals.get("source") in answers:
            survey["origin"] = origin_seen(answers[rehearsals["source"]], asked=self._asks_origin)
        results = {
            part: one.result([answers[one]] if one.question else [], survey)
            for part, one in rehearsals.items()
        }
        if results and all(result is not None and not result.get("changed") for result in results.values()):
            survey |= {"settled": True, "far_ends": (results["access"] or {})["ends"]}
        manifest = survey["manifest"] if survey["active"] in survey["releases"] else None
        deployed = manifest["token"] if manifest else None
        if (
            workload_of(self.cluster).has_controller
            and deployed
            and not given_token(self.cluster, self.variables, self._loader)
        ):
            self._adopt_token(survey, deployed)
        return survey

    def _glance(self) -> dict[str, Any]:
        """Only where the run would end by waiting for this host."""
        task, until = self._task, self.cluster.until
        waits = self.cluster.workload and until != "ready" and not (task.check_mode or task.delegate_to)
        return {"glance": True, "until": until} if waits and self._report and self._report["ready"] else {}

    @cached_property
    def _rehearsals(self) -> dict[str, Rehearsal]:
        """None where the roles must run anyway: the probe is red, or they have variables of their own."""
        ready = self._report and self._report["ready"] and not self._task.args
        if not ready or any(name.startswith(ROLE_VARIABLES) for name in self.variables):
            return {}
        return {
            part: Rehearsal(ACTIONS[part].ActionModule, self, asks_origin=self._asks_origin)
            for part in self._parts()
        }

    def _parts(self) -> list[str]:
        return list(workload_of(self.cluster).parts)

    @cached_property
    def _asks_origin(self) -> bool:
        return asks_origin(self.cluster, self.name, set(map(str, self.variables["ansible_play_hosts_all"])))

    def _adopt_token(self, survey: Survey, deployed: str) -> None:
        """A second control node takes over a running cluster's token, instead of changing it."""
        records = records_of(self.cluster, self.variables)
        kept = records.token()
        decides = self.cluster.controller is not None and self.cluster.controller.host == self.name
        if kept is None or (decides and fingerprint(kept) != deployed):
            token = self.uploader(survey).read(f"{survey['home']['path']}/current/{TOKEN}")
            records.keep_token(token.strip(), replace=decides)
