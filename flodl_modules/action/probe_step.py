"""The probe's steps on a host. Between two steps, Ansible waits for all hosts.

A step hands its result on through a registered variable: `kept` for its own host, and a small `card` for
the others. Both are JSON text, which costs Ansible the least to pass around. The cards are collected once
for all hosts.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

from ansible.errors import AnsibleError
from ansible.utils.display import Display

from flodl_deploy.planning.skipping import SKIPPED, is_dead, left_out
from flodl_deploy.probe.cards import card_of, compare, order_for
from flodl_deploy.probe.flows import judge_flows
from flodl_deploy.probe.launch import judge_launch, launcher_host, script
from flodl_deploy.probe.needs import OPTIONS, Options, request_for, request_without_file, require_torch
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import WARNING, Finding, Refusal
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.base.remote import retry_dropped_login
from flodl_modules.module_utils.probe.dial import CONNECT_WAIT, longest_dialling
from flodl_modules.module_utils.probe.report import blank_report, conclude, errors_of
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.connection import missing_from
from flodl_modules.plugin_utils.deadline import deadline
from flodl_modules.plugin_utils.deep_probe import examine, start_workers
from flodl_modules.plugin_utils.fleet.other_host import OtherHost
from flodl_modules.plugin_utils.relay import LOGIN_SECONDS, tell

from . import probe_survey, survey
from .probe_gate import errors_before_deploy

EARLY_SECONDS = 30.0  # a survey that takes longer is left to its own task
PREVIOUS = {"pairs": "survey", "verdict": "pairs"}
STEPS = ["survey", "pairs", "verdict", "plan", "cards", "workers", "measure", "deep"]
ARGUMENTS = {
    "step": {"type": "str", "required": True, "choices": STEPS},
    "of": {"type": "str", "choices": ["survey", "pairs"]},
    "settings": {"type": "dict", "options": OPTIONS},
}


class ActionModule(ClusterAction):
    TASK_OPTIONS = tuple(ARGUMENTS)

    def act(self) -> dict[str, Any]:
        arguments = self.validate_argument_spec(ARGUMENTS, required_if=[("step", "cards", ["of"])])[1]
        if arguments["step"] == "cards":
            return self._collect(arguments["of"])
        if arguments["step"] == "plan":
            return self._with_plan()
        if arguments["step"] in ("workers", "measure", "deep"):
            return self._deep(arguments["step"])
        if arguments["step"] == "survey":
            return self._survey(Options(**plain(arguments["settings"])))
        kept = json.loads(self.variables[f"flodl_probe_{PREVIOUS[arguments['step']]}"]["kept"])
        return self._pairs(kept) if arguments["step"] == "pairs" else self._verdict(kept)

    @property
    def _batch(self) -> list[str]:
        return [str(name) for name in self.variables["ansible_play_batch"]]

    def _collect(self, step: str) -> dict[str, Any]:
        results = {name: self.variables["hostvars"][name].get(f"flodl_probe_{step}") for name in self._batch}
        cards = {name: json.loads(result["card"]) if result else None for name, result in results.items()}
        return {"cards": json.dumps(cards)}

    def _cards(self, step: str) -> dict[str, Any]:
        """What each host of the play has made known; None for a host that has not come so far."""
        own = json.loads(self.variables[f"flodl_probe_{step}"]["card"])
        return {**json.loads(self.variables[f"flodl_probe_{step}_cards"]["cards"]), self.name: own}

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
        controller = (
            self.cluster.controller_on(self.name) or self.cluster.controller if self.has_file else None
        )
        kept = {"report": report, "listener": listener, "options": vars(options)}
        card = card_of(report, listener, request, controller.address if controller else None)
        card["optional"] = self._is_optional
        return {"kept": json.dumps(kept), "card": json.dumps(card), "early": json.dumps(early)}

    @property
    def _stands_alone(self) -> bool:
        """Whether this probe is no part of a deploy."""
        callers = self.variables.get("ansible_parent_role_names") or ()
        return not any(str(role).startswith("flodl.cluster.") for role in callers)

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
    def _is_optional(self) -> bool:
        return self.has_file and self.host.optional

    @property
    def _is_ssh(self) -> bool:
        return bool(self._connection.transport == "ssh")

    def _pairs(self, kept: dict[str, Any]) -> dict[str, Any]:
        options, card = Options(**kept["options"]), json.loads(self.variables["flodl_probe_survey"]["card"])
        if kept["listener"]:
            order = order_for(self.name, self._cards("survey"), bandwidth=options.bandwidth)
            try:
                reply = self._tell(kept, order, longest_dialling(len(order["peers"]), options.timeout))
                kept["report"]["pairs"], kept["markers"] = reply["pairs"], reply["markers"]
                card["called"] = {pair["to"]: pair if pair["faults"] else None for pair in reply["pairs"]}
            except Refusal as refusal:
                kept["report"] = conclude(kept["report"], {"pairs": refusal.findings}, strict=False)
                kept["listener"] = None
        return {"kept": json.dumps(kept), "card": json.dumps(card)}

    def _verdict(self, kept: dict[str, Any]) -> dict[str, Any]:
        options, report = Options(**kept["options"]), kept["report"]
        findings: dict[str, list[Finding]] = {}
        if kept["listener"]:
            cards = self._cards("pairs")
            findings["pairs"] = judge_flows(report, cards, bandwidth=options.bandwidth)
            findings["consistency"] = compare(self.name, cards, kept["markers"])
            try:
                self._tell(kept, {"do": "stop"}, CONNECT_WAIT + options.timeout)
            except Refusal as refusal:
                findings["pairs"] += refusal.findings
        if self.has_file and not is_dead(report):
            findings |= self._launch(options)
        report, plans = conclude(report, findings, strict=False), self._plans(options)
        stops = errors_before_deploy(self, report) if plans else []
        report = conclude(report, {}, strict=options.strict)
        planned = "flodl_plan" in self.variables  # a later probe comes too late to do without a host
        if not (report["ready"] or options.strict or planned) and self._is_optional:
            report = left_out(report)
        told_later = report["left_out"] and self.variables.get("flodl_probe_before_deploy") is True
        if options.show_warnings and not told_later:
            self._warn(map(Finding.from_json, report["findings"]))
        stop = json.dumps(stops[0].to_json() if stops else None)
        further = ["plan"] * plans + ["deep"] * (options.deep and self._stands_alone)
        return {"ansible_facts": {"flodl_report": report}, "further": further, "stop": stop}

    def _launch(self, options: Options) -> dict[str, list[Finding]]:
        """The check of a listed worker, made on the launcher's machine."""
        cluster, launcher = self.cluster, launcher_host(self.cluster, self.host)
        if launcher is None or (options.skip_plan and not self.variables.get("flodl_probe_before_deploy")):
            return {}
        listed = launcher.name in self.variables["groups"]["all"]
        known = self.variables["hostvars"][launcher.name] if listed else {}
        other = OtherHost.to(self, launcher.name, missing_from(known, cluster, launcher))
        text = script(cluster, self.host, launcher.user).encode()

        def attempt() -> tuple[str, str]:
            try:
                done = other._low_level_execute_command(
                    "/bin/sh -s", sudoable=bool(launcher.user), in_data=text
                )
            except AnsibleError as error:
                return "", str(error)
            return done["stdout"], done["stderr"]

        try:
            with deadline(2 * (options.timeout + LOGIN_SECONDS), launcher.name):
                printed = retry_dropped_login(attempt, lambda printed: printed[1])
        except Refusal as late:
            printed = "", late.findings[0].cause
        return {"launch": judge_launch(cluster, self.host, *printed)}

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
            self._warn(findings)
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
                self._warn(findings)
        return {"ansible_facts": {"flodl_report": report}}

    def _warn(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.severity == WARNING:
                Display().warning(f"{self.name}: {finding}")

    def _tell(self, kept: dict[str, Any], order: dict[str, Any], seconds: float) -> Any:
        with deadline(seconds + LOGIN_SECONDS, self.name):
            return tell(self, self.name, kept["listener"], order, seconds)
