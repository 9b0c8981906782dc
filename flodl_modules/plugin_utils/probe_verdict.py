"""Completes all reports in one task: the calls between hosts, their comparison, and the launcher's logins.

A task for each host would cost more than this work, which is a short ssh command or two for each.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ansible.errors import AnsibleError
from ansible.utils.display import Display

from flodl_deploy.config import Host
from flodl_deploy.planning.skipping import is_dead, left_out
from flodl_deploy.probe.cards import Cards, compare, order_for
from flodl_deploy.probe.flows import judge_flows
from flodl_deploy.probe.launch import judge_launch, launcher_host, script
from flodl_deploy.probe.needs import Options, without_mendable

from ..module_utils.base.findings import WARNING, Finding, Refusal
from ..module_utils.base.records import Report
from ..module_utils.base.remote import retry_dropped_login
from ..module_utils.probe.dial import CONNECT_WAIT, longest_dialling
from ..module_utils.probe.report import conclude, errors_of
from .action import ClusterAction
from .connection import missing_from
from .deadline import each_within
from .fleet.other_host import OtherHost
from .relay import LOGIN_SECONDS, Listeners

UNSTEPPED = ("free", "host_pinned")  # the strategies under which no host waits for another


class _Probed:
    """A host after the probe's first step."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        kept = json.loads(result["kept"])
        self.report: Report = kept["report"]
        self.card, self.listener = kept["card"], kept["listener"]
        self.options, self.plans = Options(**kept["options"]), kept["plans"]
        self.markers: list[str] = []

    def add(self, **findings: Iterable[Finding]) -> None:
        self.report = conclude(self.report, findings, strict=False)


def conclude_all(action: ClusterAction) -> dict[str, str]:
    """For each host, JSON that `verdict_of` reads."""
    if action._task.get_play().strategy.endswith(UNSTEPPED):
        return {}
    verdicts = _conclude(action, map(str, action.variables["ansible_play_batch"]), unchecked=())
    return {name: json.dumps(verdict) for name, verdict in verdicts.items()}


def verdict_of(action: ClusterAction) -> dict[str, Any]:
    """The host's `report`, and under `stop` the first error at which a deploy would stop, if it plans."""
    if text := _verdicts(action).get(action.name):
        return dict(json.loads(text))
    others = map(str, action.variables["ansible_play_batch"])  # with which it is out of step
    return _conclude(action, [action.name], unchecked=others)[action.name]


def _conclude(
    action: ClusterAction, names: Iterable[str], unchecked: Iterable[str]
) -> dict[str, dict[str, Any]]:
    results = {name: action.fact(name, "flodl_probe_survey") or {} for name in names}
    hosts = {name: _Probed(result) for name, result in results.items() if "kept" in result}
    _compare(action, hosts, dict.fromkeys(unchecked) | {name: host.card for name, host in hosts.items()})
    if action.has_file:
        _try_launches(action, hosts)
    return {name: _verdict(action, name, host) for name, host in hosts.items()}


def _verdicts(action: ClusterAction) -> Mapping[str, str]:
    return dict(action.variables.get("flodl_probe_verdicts", {}).get("verdicts", {}))


def _compare(action: ClusterAction, hosts: Mapping[str, _Probed], cards: Cards) -> None:
    listeners = Listeners(action, {name: one.listener for name, one in hosts.items() if one.listener})
    timeout = max((one.options.timeout for one in hosts.values()), default=0)
    orders = {name: order_for(name, cards, bandwidth=hosts[name].options.bandwidth) for name in listeners}
    forks = action.variables.get("ansible_forks")
    replies = listeners.tell(orders, longest_dialling(len(orders), timeout), forks)
    present = {name: one for name, one in hosts.items() if one.listener is not None}
    for name, host in list(present.items()):
        reply = replies.get(name, {"pairs": [], "markers": []})
        if isinstance(reply, Refusal):
            host.add(pairs=reply.findings)
            del present[name]
        else:
            host.report["pairs"], host.markers = reply["pairs"], reply["markers"]
            host.card["called"] = {pair["to"]: pair if pair["faults"] else None for pair in reply["pairs"]}
    stops = {name: {"do": "stop"} for name in listeners if name in present}
    ends = listeners.tell(stops, CONNECT_WAIT + timeout, forks)
    for name, host in present.items():
        unended = end.findings if isinstance(end := ends.get(name), Refusal) else ()
        flows = judge_flows(host.report, cards, bandwidth=host.options.bandwidth)
        host.add(pairs=[*flows, *unended], consistency=compare(name, cards, host.markers))


def _try_launches(action: ClusterAction, hosts: Mapping[str, _Probed]) -> None:
    """The checks of listed workers, made on the launcher's machine."""
    cluster, workers, jobs = action.cluster, {}, {}
    for name, host in hosts.items():
        worker = action.host_named(name)
        is_skipped = host.options.skip_plan and not action.variables.get("flodl_probe_before_deploy")
        if (launcher := launcher_host(cluster, worker)) and not (is_skipped or is_dead(host.report)):
            workers[name], jobs[name] = worker, _launch(action, launcher, worker)
    if not jobs:
        return
    seconds = 2 * (max(hosts[name].options.timeout for name in jobs) + LOGIN_SECONDS)
    assert cluster.controller
    width = action.variables.get("ansible_forks")
    for name, reply in each_within(seconds, jobs, width=width, host=cluster.controller.host).items():
        printed = ("", reply.findings[0].cause) if isinstance(reply, Refusal) else reply
        hosts[name].add(launch=judge_launch(cluster, workers[name], *printed))


def _launch(action: ClusterAction, launcher: Host, worker: Host) -> Callable[[], tuple[str, str]]:
    listed = launcher.name in action.variables["groups"]["all"]
    known = action.variables["hostvars"][launcher.name] if listed else {}
    other = OtherHost.to(action, launcher.name, missing_from(known, action.cluster, launcher))
    text = script(action.cluster, worker, launcher.user).encode()

    def attempt() -> tuple[str, str]:
        try:
            done = other._low_level_execute_command("/bin/sh -s", sudoable=bool(launcher.user), in_data=text)
        except AnsibleError as error:
            return "", str(error)
        return done["stdout"], done["stderr"]

    return partial(retry_dropped_login, attempt, lambda printed: printed[1])


def _verdict(action: ClusterAction, name: str, host: _Probed) -> dict[str, Any]:
    options = host.options
    stops = errors_before_deploy(action, name, host.report) if host.plans else []
    report = conclude(host.report, {}, strict=options.strict)
    planned = "flodl_plan" in action.variables  # a later probe comes too late to do without a host
    if not (report["ready"] or options.strict or planned) and host.card["optional"]:
        report = left_out(report)
    told_later = report["left_out"] and action.variables.get("flodl_probe_before_deploy") is True
    if options.show_warnings and not told_later:
        show_warnings(name, map(Finding.from_json, report["findings"]))
    return {"report": report, "stop": stops[0].to_json() if stops else None}


def show_warnings(name: str, findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.severity == WARNING:
            Display().warning(f"{name}: {finding}")


def errors_before_deploy(action: ClusterAction, name: str, report: Report) -> list[Finding]:
    """The errors at which a deploy stops, as it cannot mend them."""
    network = action.cluster.network is not None and "flodl_network_spoke" not in action.variables
    return errors_of(without_mendable(report, action.host_named(name), network=network))


def require_ready(action: ClusterAction, report: Report, *, before_deploy: bool, spare_dead: bool) -> None:
    """With `spare_dead`, a host that cannot be reached passes as long as another can."""
    others = (json.loads(text)["report"] for text in _verdicts(action).values())
    if spare_dead and is_dead(report) and any(not (is_dead(one) or one["left_out"]) for one in others):
        return
    if errors := errors_before_deploy(action, action.name, report) if before_deploy else errors_of(report):
        raise Refusal(errors)
