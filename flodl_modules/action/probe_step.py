"""The probe's steps on a host. Between two steps, Ansible waits for all hosts.

A step hands its result on through a registered variable, as JSON text, which costs Ansible the least to pass
around.
"""

from __future__ import annotations

import json
import math
from typing import Any

from flodl_deploy.planning.skipping import SKIPPED
from flodl_deploy.probe.cards import card_of
from flodl_deploy.probe.needs import OPTIONS, Options, request_for, request_without_file, require_torch
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.probe.dial import longest_dialling
from flodl_modules.module_utils.probe.report import blank_report, conclude, errors_of
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.deadline import deadline
from flodl_modules.plugin_utils.deep_probe import examine, start_workers
from flodl_modules.plugin_utils.probe_verdict import conclude_all, show_warnings, verdict_of
from flodl_modules.plugin_utils.relay import LOGIN_SECONDS, with_login

from . import probe_survey, survey

EARLY_SECONDS = 30.0  # a survey that takes longer is left to its own task
STEPS = ["survey", "compare", "report", "plan", "workers", "measure", "deep"]
ARGUMENTS = {
    "step": {"type": "str", "required": True, "choices": STEPS},
    "settings": {"type": "dict", "options": OPTIONS},
}


class ActionModule(ClusterAction):
    TASK_OPTIONS = tuple(ARGUMENTS)

    def act(self) -> dict[str, Any]:
        arguments = self.validate_argument_spec(ARGUMENTS)[1]
        if arguments["step"] == "survey":
            return self._survey(Options(**plain(arguments["settings"])))
        if arguments["step"] == "compare":
            return {"verdicts": conclude_all(self)}
        if arguments["step"] == "report":
            return self._report()
        return self._with_plan() if arguments["step"] == "plan" else self._deep(arguments["step"])

    @property
    def _batch(self) -> list[str]:
        return [str(name) for name in self.variables["ansible_play_batch"]]

    def _survey(self, options: Options) -> dict[str, Any]:
        hosts, dialled = (
            len(self._batch),
            plain(self._connection.get_option("host") if self._is_ssh else None),
        )
        if options.deep and self._stands_alone:
            require_torch(self.cluster if self.has_file else None)
        if self.has_file:
            request = request_for(self.cluster, self.host, options, dialled=dialled)
        else:
            peers = [self.fact(name, "ansible_host") or name for name in self._batch if name != self.name]
            request = request_without_file(self.name, dialled, peers, options)
        request["strict"] = False  # until the verdict, which must know what a deploy would stop at
        (asked, patience), early = self._early_survey(options), {}
        limit = 2 * options.timeout + LOGIN_SECONDS + (patience if asked else 0)
        if hosts > 1:
            rounds = math.ceil(hosts / self.variables.get("ansible_forks", hosts))
            request["listen"] = rounds * (limit + longest_dialling(hosts, options.timeout) + LOGIN_SECONDS)
        try:
            with deadline(limit, self.name):
                if asked:
                    reply = self.call("survey", **asked, probe=request, patience=patience)
                    early = {digest(asked): reply["survey"]}
                else:
                    reply = self.call("probe", request=request, require_ready=False)
            report: Report = reply["report"]
        except Refusal as refusal:
            if any(finding.code == "bad-request" for finding in refusal.findings):
                raise
            report = conclude(blank_report(self.name), {"connection": refusal.findings}, strict=False)
        report["checks"] = {"connection": [], **report["checks"]}
        listener = report.pop("listener", None)
        listener = listener and with_login(self, listener)
        controller = (
            self.cluster.controller_on(self.name) or self.cluster.controller if self.has_file else None
        )
        card = card_of(report, listener, request, controller.address if controller else None)
        card["optional"] = self.has_file and self.host.optional
        kept = {"report": report, "listener": listener, "card": card, "options": vars(options)}
        return {"kept": json.dumps({**kept, "plans": self._plans(options)}), "early": json.dumps(early)}

    @property
    def _stands_alone(self) -> bool:
        """Whether this probe is no part of a deploy."""
        callers = self.variables.get("ansible_parent_role_names") or ()
        is_called = any(str(role).startswith("flodl.cluster.") for role in callers)
        return not (is_called or self.variables.get(survey.EARLY))

    def _plans(self, options: Options) -> bool:
        """Whether this probe also plans. Within our other roles, the deploy itself does."""
        return (
            self.has_file and self._stands_alone and not (options.skip_plan or "flodl_plan" in self.variables)
        )

    def _early_survey(self, options: Options) -> tuple[dict[str, Any] | None, float]:
        """The survey that follows a green probe, for the probe's call to answer too, and its seconds."""
        if self._plans(options):
            questions = survey.Questions(self, probe_survey.parts_of(self.cluster, options), glance=False)
            return questions.arguments(), min(EARLY_SECONDS, options.timeout)
        if self.has_file and self.variables.get(survey.EARLY):
            parts = self.cluster.traits.parts
            return survey.Questions(self, parts, glance=not self._task.check_mode).arguments(), EARLY_SECONDS
        return None, 0

    @property
    def _is_ssh(self) -> bool:
        return bool(self._connection.transport == "ssh")

    def _report(self) -> dict[str, Any]:
        options, verdict = probe_survey.options_of(self), verdict_of(self)
        further = ["plan"] * self._plans(options) + ["deep"] * (options.deep and self._stands_alone)
        facts = {"flodl_report": verdict["report"]}
        return {"ansible_facts": facts, "further": further, "stop": json.dumps(verdict["stop"])}

    def _with_plan(self) -> dict[str, Any]:
        """The report with what a deploy would refuse on this host, less the faults that it has already."""
        options, report = probe_survey.options_of(self), self.fact(self.name, "flodl_report")
        own = self.fact(self.name, "flodl_survey")
        planned = json.loads(self.variables["flodl_probe_plan"]["findings"])
        known = {finding.code for finding in errors_of(report)} | ({SKIPPED} if report["left_out"] else set())
        found = map(Finding.from_json, [*own.get("refusals", ()), *planned.get(self.name, ())])
        findings = [finding for finding in found if finding.code not in known]
        if findings or self.name in planned:  # the check must not pass where no plan was made
            report = conclude(report, {"plan": findings}, strict=options.strict)
        if not options.strict and any(finding.code == SKIPPED for finding in findings):
            report["left_out"] = True
        if options.show_warnings and not options.strict:
            show_warnings(self.name, findings)
        return {"ansible_facts": {"flodl_report": report}}

    def _deep(self, step: str) -> dict[str, Any]:
        """A host that is red already, or left out, does no work."""
        options, report = probe_survey.options_of(self), self.fact(self.name, "flodl_report")
        if step == "workers":
            works = report["ready"] and not report["left_out"]
            return {"started": json.dumps(start_workers(self, options.timeout) if works else {})}
        if step == "measure":
            return {"measured": json.dumps(examine(self, options.timeout))}
        if own := json.loads(self.variables["flodl_probe_measured"]["measured"]).get(self.name):
            findings = list(map(Finding.from_json, own["findings"]))
            report = {**conclude(report, {"deep": findings}, strict=options.strict), "deep": own["deep"]}
            if options.show_warnings and not options.strict:
                show_warnings(self.name, findings)
        return {"ansible_facts": {"flodl_report": report}}
