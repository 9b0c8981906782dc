"""Waits for a pipeline's controller: until it is idle, until it lists this host, until the model answers.

A deploy calls these through `delegate.in_release`, so their names and parameters must not change.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Iterator, Mapping, Sequence
from urllib.parse import quote

from .base.client import TIMEOUT, Client
from .base.delegate import in_release
from .base.files import modified_at
from .base.findings import Finding, Refusal, refuse
from .base.layout import Layout, has_shape, read_stored
from .base.logs import tail
from .base.records import Endpoint, Manifest
from .base.tls import Credentials
from .install.release import CONTROLLER, CREDENTIALS, JOIN, active_name, runs_as_wanted

POLL = 0.2
DIAL_LIMIT = 30.0  # for a controller that should be up to answer at all
ANSWER_LIMIT = 3.0  # for one answer: an agent keeps the port open for a controller that has died
LOG_LINES = 15


class Patience:
    """A timeout on lack of progress, for a polling loop."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._seen: object = None
        self._since = time.monotonic()

    def lasts(self, sign: object = None) -> bool:
        """Sleep for one poll. False once `sign` has not changed for `limit` seconds."""
        if sign != self._seen:
            self._seen, self._since = sign, time.monotonic()
        time.sleep(POLL)
        return time.monotonic() - self._since < self.limit


def credentials_of(layout: Layout) -> Credentials:
    file = layout.current / CREDENTIALS
    stored = read_stored(file)
    if not (stored and has_shape(stored, dict.fromkeys(("certificate", "key", "hosts"), str))):
        cause = f"{file} is missing or damaged."
        raise refuse("release-damaged", cause, "Run `fdl-deploy up`, which writes it again.")
    return Credentials.from_json(stored)


def _client(layout: Layout, far: Endpoint, timeout: float) -> Client:
    return Client.direct(far["address"], far["port"], credentials_of(layout), timeout=timeout)


def _active(layout: Layout, timeout: float = TIMEOUT) -> tuple[Manifest, Client]:
    manifest = layout.manifest()
    if manifest is None:
        raise refuse("no-release", "This host has no active release.", "Run the whole deploy.")
    far = manifest["controller"]
    if "standby" in far and _uses_standby(layout, manifest):
        far = far["standby"]
    return manifest, _client(layout, far, timeout)


def _uses_standby(layout: Layout, manifest: Manifest) -> bool:
    """Either controller speaks for the active one. A host asks its own, or else the first that answers."""
    if CONTROLLER in manifest["services"]:
        return not manifest["services"][CONTROLLER]["settings"]["is_first"]
    first = manifest["controller"]
    for far in (first, first["standby"]):
        with contextlib.suppress(Refusal):
            _client(layout, far, ANSWER_LIMIT).standing()
            return far is not first
    return False


def await_idle(layout: Layout, stall: float, *, drain: bool = True, own_only: bool = False) -> None:
    """Tell the controller that nodes are about to restart, so that requests wait and no layers move.

    With `drain`, first have it hold new requests, and let those in flight finish, unless they are stuck.
    With `own_only`, a controller on another host is left alone.
    """
    running = layout.running()
    own = running.get(CONTROLLER)
    if (own_only and own is None) or (own is not None and not own.get("child")):  # none here, or it has died
        return
    # A training agent picks its own moment, and its ranks need no controller.
    if not running or JOIN in running or "model" not in (layout.manifest() or {}):
        return
    patience = Patience(stall)
    with contextlib.suppress(Refusal, OSError):  # no controller, so no request to lose
        if own and own.get("fault"):  # it may be about to die again, behind a port that stays open
            _active(layout, ANSWER_LIMIT)[1].state()
        client = _active(layout)[1]
        while drain:
            requests = client.drain().get("requests") or {}
            busy = requests.get("owed") or requests.get("running")
            drain = bool(busy) and patience.lasts(requests["steps"])
        client.order("/hold")


def await_drained(layout: Layout, stall: float, addrs: Sequence[str]) -> None:
    """Give the pipelines with these nodes no new requests, and let theirs finish, unless they are stuck."""
    client, patience = _active(layout)[1], Patience(stall)
    while True:
        *_, state = [client.order("/drain/" + quote(addr, safe="")) for addr in addrs]
        steps = [
            one["requests"]["steps"]
            for one in state["pipelines"]
            if one["unfinished"] and any(stage["addr"] in addrs for stage in one["stages"])
        ]
        if not (steps and patience.lasts(steps)):
            return


def try_in_release(layout: Layout, wait: Callable[..., None], stall: float, **options: Any) -> None:
    """For the waits that spare requests. Where no release can run, no controller has one to lose."""
    with contextlib.suppress(Refusal, OSError):
        in_release(layout, wait, stall, **options)


def release_hold(layout: Layout, stall: float) -> None:
    """For a deploy that does not wait for the pipeline. The controller answers once that has formed."""
    with contextlib.suppress(Refusal):
        _active(layout, min(stall, TIMEOUT))[1].order("/release")


def await_listed(
    layout: Layout, stall: float, *, or_dialing: bool = False, only: str | None = None
) -> dict[str, Any]:
    """Until the controller lists this release's nodes. Fails as soon as one of its services does.

    With `or_dialing`, nodes that stay up while no controller answers will do, and the result is empty.
    With `only`, the other services are not waited for.
    """
    manifest, client = _active(layout, ANSWER_LIMIT)
    if only:
        manifest = {**manifest, "services": {only: manifest["services"][only]}}
    failures = {service: status.get("failures", 0) for service, status in layout.running().items()}
    progress = Patience(stall)
    silence = Patience(stall if CONTROLLER in manifest["services"] else min(stall, DIAL_LIMIT))
    while True:
        raise_faults(layout, manifest, failures)
        try:
            state = client.state()
            if CONTROLLER in manifest["services"] and "standby" in manifest["controller"]:
                state.update(client.standing())  # the release of this host's controller
        except Refusal as refusal:
            if silence.lasts():
                continue
            if or_dialing and CONTROLLER not in manifest["services"]:
                return {}
            fix = "Deploy the controller's host too, and let this host through to that port."
            findings = [Finding(finding.code, finding.cause, fix) for finding in refusal.findings]
            raise Refusal(findings, log=logs_of(layout, manifest["services"])) from None
        silence.lasts(time.monotonic())
        refused = state.get("refused_plan")
        if refused and CONTROLLER in manifest["services"] and refused["release"] == active_name(layout):
            raise with_log(layout, CONTROLLER, {"findings": [refused["fault"]]})
        absent = list(_unlisted(layout, manifest, state))
        if not absent:
            return state
        if not progress.lasts([modified_at(layout.service_file(one, "progress")) for one in absent]):
            cause = f"{', '.join(absent)} has not joined, and made no progress for {stall:.0f} s."
            fix = "See its log. Raise deploy.stall_timeout if this host is merely slow."
            raise refuse("not-joined", cause, fix, log=logs_of(layout, absent))


def _unlisted(layout: Layout, manifest: Manifest, state: Mapping[str, Any]) -> Iterator[str]:
    running = layout.running()
    members = {(member.get("addr"), member.get("release")) for member in state["members"]}
    for service, spec in manifest["services"].items():
        if service == CONTROLLER:
            if state.get("release") != active_name(layout):
                yield service
        elif not runs_as_wanted(running.get(service), manifest, service) or (
            (spec["settings"]["addr"], running[service]["release"]) not in members
        ):
            yield service


def raise_faults(layout: Layout, manifest: Manifest, failures: Mapping[str, int]) -> None:
    running = layout.running()
    for service in manifest["services"]:
        status = running.get(service)
        if status is None:
            cause = f"The agent of {service} is not running."
            fix = "See its log, and deploy again."
            raise refuse("service-died", cause, fix, log=logs_of(layout, [service]))
        if status.get("fault") and (not status["child"] or status["failures"] > failures.get(service, 0)):
            raise with_log(layout, service, status["fault"])


def with_log(layout: Layout, service: str, fault: Mapping[str, Any]) -> Refusal:
    """The refusal that a service has recorded, with the end of its log."""
    return Refusal.from_json({**fault, "log": logs_of(layout, [service])})


def logs_of(layout: Layout, services: Any) -> str:
    return "\n".join(f"{layout.log(service)}:\n{tail(layout, service, LOG_LINES)}" for service in services)


def awaited(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The nodes without which the pipeline cannot form."""
    return [one for one in state.get("stages", ()) if one["role"] == "active" and one["state"] != "joined"]


def _answer(client: Client, pipeline: Mapping[str, Any], planned: bool) -> dict[str, Any]:
    serving = [stage for stage in pipeline["stages"] if stage["role"] == "active"]
    node, embed = serving[0]["addr"] if planned else None, pipeline["task"] == "embed"
    *_, answer = client.generate(prompt="Hello", max_tokens=1, node=node, embed=embed)
    return {
        "token_ids": answer["token_ids"],
        "stages": serving,
        **{key: pipeline[key] for key in ("names", "copy", "model", "as_planned")},
    }


def await_contact(controllers: Mapping[str, Client], limit: float) -> list[str]:
    """Until each of two controllers has heard the other. Returns the addresses of those that have not."""

    def hears_other(client: Client) -> bool:
        with contextlib.suppress(Refusal):
            return bool(client.standing().get("hears_other"))
        return False

    waiting, patience = list(controllers), Patience(limit)
    while (waiting := [one for one in waiting if not hears_other(controllers[one])]) and patience.lasts():
        pass
    return waiting


def _cut_off(layout: Layout, manifest: Manifest, stall: float) -> list[str]:
    first = manifest["controller"]
    pair = (first, first["standby"]) if "standby" in first else ()
    clients = {far["address"]: _client(layout, far, ANSWER_LIMIT) for far in pair}
    return await_contact(clients, min(stall, DIAL_LIMIT))


def await_answer(layout: Layout, stall: float) -> dict[str, Any]:
    """Until one token has passed through every stage. With no nodes planned, there may be none to ask."""
    manifest, client = _active(layout)
    planned = bool(manifest["layers"])
    patience = Patience(max(stall * planned, DIAL_LIMIT))
    client.order("/release")
    while True:
        # A standby that has yet to hear from the active controller does not pass the order on.
        state = client.order("/release") if "standby" in manifest["controller"] else client.state()
        if fault := (state["holding"] or {}).get("fault"):
            raise Refusal([Finding.from_json(fault)], log=logs_of(layout, manifest["services"]))
        if all(one["serving"] for one in state["pipelines"]) and not state["holding"]:
            try:
                answers = [_answer(client, one, planned) for one in state["pipelines"]]
                return {**answers[0], "pipelines": answers, "cut_off": _cut_off(layout, manifest, stall)}
            except Refusal as refusal:
                if refusal.findings[0].code != "queue-full":
                    raise Refusal(refusal.findings, log=logs_of(layout, manifest["services"])) from None
        lasts = patience.lasts([len(state["members"]), state["requests"]["steps"]])
        if not planned and not (lasts and any(stage["role"] == "active" for stage in state["stages"])):
            return {"awaits": [state["joined_ranks"], state["min_rank_start"]]}
        if not lasts:
            absent = [stage["addr"] for stage in awaited(state)]
            cause = f"After {stall:.0f} s the pipeline still waits for {', '.join(absent) or 'its links'}."
            finding = Finding("not-serving", cause, "See `fdl-deploy status`, and the logs of those hosts.")
            findings = [Finding.from_json(state["error"]) if state["error"] else finding]
            raise Refusal(findings, log=logs_of(layout, manifest["services"]))
