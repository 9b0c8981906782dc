"""Surveys a host. Delegated, it looks at a host outside --limit, whose silence is no failure.

It calls each preparing action's `arguments`, and so asks in check mode exactly what the role would.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any, cast

from flodl_deploy.agenda import asks_origin, origin_seen
from flodl_deploy.planning.skipping import is_dead, reason_of, skipping
from flodl_deploy.probe.needs import Options, request_for
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.proof import fingerprint
from flodl_modules.module_utils.base.records import Report, Survey
from flodl_modules.module_utils.install.release import TOKEN
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.cluster_token import given_token, records_of
from flodl_modules.plugin_utils.deadline import deadline
from flodl_modules.plugin_utils.probe_verdict import require_ready, verdict_of
from flodl_modules.plugin_utils.site_action import SiteAction

from . import access, data, libtorch, packages, script, source

OUTSIDE_LIMIT = 90.0
# For each part of a training host's preparation, the function that gives its module's arguments.
PARTS = {
    "access": access.arguments,
    "data": data.arguments,
    "libtorch": libtorch.arguments,
    "packages": packages.arguments,
    "script": script.arguments,
    "source": source.arguments,
}
ROLE_VARIABLES = (*(f"flodl_{part}_" for part in PARTS), "flodl_identity_file", "flodl_ssh_options")

EARLY = "flodl_surveys_early"  # set by a play whose survey stands in for the last tasks of its only probe


class Questions:
    """What a survey asks of the action's host, and how the answers are read.

    The host runs the module of each of `parts` in check mode. With `glance`, it also says whether it has
    joined. Parts are left to their roles where those have variables of their own.
    """

    def __init__(self, action: ClusterAction, parts: Iterable[str], *, glance: bool) -> None:
        self._action, self._glance = action, glance
        self.parts = [] if any(name.startswith(ROLE_VARIABLES) for name in action.variables) else list(parts)
        self.refusals: dict[str, Refusal] = {}
        self.changing: set[str] = set()
        self._asked: dict[str, dict[str, Any]] = {}
        for part in self.parts:
            try:
                if options := PARTS[part](action, {}):
                    self._asked[part] = options
            except Refusal as refusal:
                self.refusals[part] = refusal
        if "source" in self._asked:
            playing = set(map(str, action.variables["ansible_play_hosts_all"]))
            self._asked["source"]["ask_origin"] = asks_origin(action.cluster, action.name, playing)

    def arguments(self) -> dict[str, Any]:
        """Those of the module `survey`."""
        action, cluster = self._action, self._action.cluster
        nodes = [{"port": node.port, "ckpt_dir": node.ckpt_dir} for node in cluster.nodes_on(action.name)]
        controller = cluster.controller_on(action.name)
        if controller and any(one.serve_weights for one in cluster.pipelines):
            nodes.append({"port": controller.port, "ckpt_dir": ""})
        questions = [
            {"module": part, "arguments": action.with_account(options)}
            for part, options in self._asked.items()
        ]
        waits = self._glance and cluster.workload and cluster.until != "ready"
        glance = {"glance": True, "until": cluster.until} if waits else {}
        return action.with_account({**action.site_options, "nodes": nodes, "questions": questions, **glance})

    def read(self, survey: Survey) -> None:
        """Replace the survey's `answers` by what follows from them. It is `settled` if no part has work."""
        answers, ends = dict(zip(self._asked, survey.pop("answers"), strict=True)), []
        if "source" in answers:
            survey["origin"] = origin_seen(answers["source"], asked=self._asked["source"]["ask_origin"])
        for part, answer in answers.items():
            try:
                if "refusal" in answer:
                    raise Refusal.from_json(answer["refusal"])
                if part == "access":
                    ends = access.far_ends(self._action, self._asked[part], answer)
                elif part == "script":
                    answer = script.changes_due(answer, script.needs_of(self._action, {}, answer), survey)
                if self._action.warn(answer)["changed"]:
                    self.changing.add(part)
            except Refusal as refusal:
                self.refusals[part] = refusal
        if self.parts and not (self.refusals or self.changing):
            survey.update({"settled": True, "far_ends": ends})


class ActionModule(SiteAction):
    MODULE = "survey"
    follows_probe = False  # so that the probe's call may have brought the answer

    def act(self) -> dict[str, Any]:
        if not self.variables.get(EARLY) or self._task.delegate_to:
            return self.look()
        facts = {"flodl_report": verdict_of(self)["report"]}
        self.follows_probe, self.variables = True, {**self.variables, **facts}
        require_ready(self, facts["flodl_report"], before_deploy=True, spare_dead=True)
        return {**self.look(), "ansible_facts": facts}

    def look(self) -> dict[str, Any]:
        if not self.has_file:
            return self.on_site()
        if self._task.delegate_to and not self.cluster.traits.has_controller:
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
        if self.follows_probe and not self._task.delegate_to:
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

    @cached_property
    def questions(self) -> Questions:
        """A host whose probe is red is asked about no part, as its roles must run anyway."""
        task, ready = self._task, bool(self._report and self._report["ready"])
        glance = ready and not (task.check_mode or task.delegate_to)
        return Questions(self, self._parts() if ready and not task.args else (), glance=glance)

    def _parts(self) -> Iterable[str]:
        return self.cluster.traits.parts

    def _survey(self) -> Survey:
        survey = cast(Survey, self.call("survey", **self.questions.arguments() | plain(self._task.args)))
        self.questions.read(survey)
        manifest = survey["manifest"] if survey["active"] in survey["releases"] else None
        deployed = manifest["token"] if manifest else None
        if (
            self.cluster.traits.has_controller
            and deployed
            and not given_token(self.cluster, self.variables, self._loader)
        ):
            self._adopt_token(survey, deployed)
        return survey

    def _adopt_token(self, survey: Survey, deployed: str) -> None:
        """A second control node takes over a running cluster's token, instead of changing it."""
        records = records_of(self.cluster, self.variables)
        kept = records.token()
        decides = self.cluster.controller is not None and self.cluster.controller.host == self.name
        if kept is None or (decides and fingerprint(kept) != deployed):
            token = self.uploader(survey).read(f"{survey['home']['path']}/current/{TOKEN}")
            records.keep_token(token.strip(), replace=decides)
