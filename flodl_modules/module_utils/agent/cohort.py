"""Waits until the controller of a torch cluster lists this host, and says how its run stands."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Mapping

from ..base.client import Client
from ..base.findings import Finding, Refusal, refuse
from ..base.layout import Layout
from ..base.records import Manifest
from ..install.release import CONTROLLER, JOIN, active_name
from ..joining import Patience, credentials_of, logs_of, with_log
from ..script.record import ScriptStore
from ..versions.pin import Pin, is_outdated
from .recipe import Place, Recipe
from .tunnel import ANSWER_WAIT, way_to_launcher

REFUSALS = 4  # in a row; the first few may come from hosts that have yet to take up the same deploy
LATER = "The run keeps its version; the new script and settings apply to the next."
NEXT = "It takes part when the cohort next forms."


def await_cohort(layout: Layout, manifest: Manifest, stall: float, until: str | None) -> dict[str, Any]:
    services, far = manifest["services"], manifest["controller"]
    settings = services[JOIN]["settings"] if JOIN in services else None
    way: ContextManager[tuple[str, int]] = contextlib.nullcontext((far["address"], far["port"]))
    if settings and CONTROLLER not in services:
        way = way_to_launcher(Recipe(**settings["recipe"]), Place.of(layout))
    crashes = {name: status.get("failures", 0) for name, status in layout.running().items()}
    first, patience, reopened = _progress(layout), Patience(stall), False
    with way as address:
        client = Client.direct(*address, credentials_of(layout), timeout=ANSWER_WAIT)
        while True:
            _raise_crashes(layout, crashes)
            state, progress = _state(client), _progress(layout)
            if state and CONTROLLER in services and state.get("release") != active_name(layout):
                state = None
            if state and state["phase"] == "failed" and state["error"]["code"] == "window-expired":
                if not stall:
                    raise Refusal([Finding.from_json(state["error"])])
                state, reopened = client.order("/reopen"), True
            found: dict[str, Any] | None = {"state": "joined", "notes": []} if state else None
            if settings:
                earlier = first.get("attempt", 0) if progress.get("pid") == first.get("pid") else 0
                keeps_failing = progress.get("attempt", 0) - earlier >= REFUSALS
                found = _state_of_host(layout, settings, state, progress, until, keeps_failing=keeps_failing)
            if found:
                return {**found, "changed": reopened, "run": state and _summary(state)}
            if stall and progress.get("fault"):
                layout.service_file(JOIN, "wake").touch()
            if not patience.lasts():
                cause = f"The controller has not listed {manifest['host']} in {stall:.0f} s."
                raise refuse("not-joined", cause, "See the log.", log=logs_of(layout, services))


def _state(client: Client) -> dict[str, Any] | None:
    try:
        return client.state()
    except Refusal:
        return None


def _progress(layout: Layout) -> dict[str, Any]:
    progress = layout.progress(JOIN)
    return progress if progress.get("pid", 0) == layout.running().get(JOIN, {}).get("child") else {}


def _raise_crashes(layout: Layout, before: Mapping[str, int]) -> None:
    for service, status in layout.running().items():
        if status.get("fault") and status.get("failures", 0) > before.get(service, 0):
            raise with_log(layout, service, status["fault"])


def _state_of_host(
    layout: Layout,
    settings: Mapping[str, Any],
    state: Mapping[str, Any] | None,
    progress: Mapping[str, Any],
    until: str | None,
    *,
    keeps_failing: bool,
) -> dict[str, Any] | None:
    """The host's state and notes, or None while that is still open."""
    name, record = settings["recipe"]["host"], ScriptStore(layout).read(settings["script"])
    member = next((one for one in state["members"] if one["host"] == name), None) if state else None
    if state and name in state["unheard"] and progress.get("phase") == "training":
        return {"state": "joined", "notes": [LATER]}
    under_way = bool(state and state["cohort"] and state["phase"] not in ("done", "failed"))
    if state and member and progress.get("admitted"):
        is_active, pin = member["release"] == active_name(layout), Pin.read(layout)
        if member["state"] == "training" or (is_active and under_way and pin and not pin.ended):
            notes = [LATER] if is_outdated(layout) else []
        elif is_active and not pin and record and progress.get("script") == record.script.signature:
            notes = []
        else:
            return None
        waits = state["phase"] == "training" and not member["ranks"] and member["state"] != "training"
        return {"state": "joined", "notes": notes + [NEXT] * waits}
    if not (keeps_failing and progress.get("fault")):
        return None
    fault = Refusal.from_json(progress["fault"])
    code = fault.findings[0].code
    if code == "controller-unreachable" and until == "dialing":
        return {"state": "dialing", "notes": [fault.findings[0].cause]}
    if code == "wrong-model" and until != "joined" and under_way:
        return {"state": "dialing", "notes": [fault.findings[0].cause, "It takes part in the next run."]}
    if code == "controller-unreachable" and (state or CONTROLLER in layout.running()):
        return None  # it has only just started
    if code in ("controller-unreachable", "wrong-model") and progress.get("failing_for", 0) < 15:
        return None
    raise with_log(layout, JOIN, progress["fault"])


def _summary(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in ("members", "refusals")}
