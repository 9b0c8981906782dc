"""A pipeline's /state.json for a terminal, as its dashboard shows it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.findings import Finding, gb

from .report import print_table

EVENTS_SHOWN = 8
_HEADING = [
    "node",
    "host",
    "role",
    "state",
    "layers",
    "precision",
    "device",
    "kernel",
    "memory",
    "hop",
    "step",
]


def print_pipeline(state: Mapping[str, Any]) -> None:
    serving = "is serving" if state["serving"] else "is not serving"
    requests = "{running} running, {waiting} waiting".format(**state["requests"])
    figures = f"epoch {state['epoch']}; failovers: {state['failovers']}; requests: {requests}"
    print(f"{state['cluster']} {serving} {state['model']['name']} ({figures})")
    print_table([_HEADING, *map(_row, state["stages"])])
    if not state["as_planned"]:
        print("A failover is in force. `fdl-deploy failback` returns to the plan.")
    if holding := state.get("holding"):
        print(f"A deploy restarts the controller, and {holding['requests']} request(s) are held meanwhile.")
    if state["events"]:
        print()
        print_table(
            [[_clock(one["at"]), one["kind"], one["text"]] for one in state["events"][-EVENTS_SHOWN:]]
        )
    if state["error"]:
        print(f"\n{Finding.from_json(state['error'])}")
    for refusal in [] if state["serving"] else state["refusals"]:
        print(f"refused {refusal['addr']}: {refusal['cause']}")


def _row(stage: Mapping[str, Any]) -> list[str]:
    used, cap = (stage["memory"][key] for key in ("used", "cap"))
    cells = {
        **stage,
        "node": stage["addr"],
        "role": f"{stage['role']} for {stage['covers']}" if stage["covers"] else stage["role"],
        "memory": (gb(used) if used else "-") + (f" of {gb(cap)}" if cap else ""),
        "hop": _time(stage["hop_ms"]),
        "step": _time(stage["step_ms"]),
    }
    return [cells[name] or "-" for name in _HEADING]


def _time(ms: float | None) -> str | None:
    return None if ms is None else f"{ms:.{2 if ms < 1 else 1}f} ms"


def _clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
