"""What `status` prints for each workload."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.base.findings import Finding, gb

from ..config import Cluster
from ..planning.run_report import headline
from .common import print_table
from .runner import Outcome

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
_WELL = ("joined", "dialing", "resting", "preparing", "starting")


def print_cohort(state: Mapping[str, Any]) -> None:
    print(f"{state['cluster']}: {headline(state)}")
    if state["cap_remaining_secs"] is not None:
        soon = state["start_mode"] != "manual" and not state["cohort"] and state["window_remaining_secs"]
        closes = f"closes on a quorum in {soon} s, and " if soon else ""
        print(f"The window {closes}expires in {state['cap_remaining_secs']} s.")
    rows = [
        [one["host"], one["addr"], _span(one["ranks"]), one["libtorch"], _devices(one["gpus"]), one["state"]]
        for one in state["members"]
    ]
    listed = {one["host"] for one in state["members"]}
    absent = dict.fromkeys([*state["absent"], *(seat["host"] for seat in state["cohort"])])
    rows += [[host, "-", "-", "-", "-", "absent"] for host in absent if host not in listed]
    print_table([["host", "address", "ranks", "torch", "devices", "state"], *rows])
    for refusal in state["refusals"]:
        print(f"refused {refusal['addr']}: {refusal['cause']} [{refusal['code']}]")
    if state["error"]:
        print(Finding.from_json(state["error"]))
    for line in (state["traceback"] or "").splitlines():  # a script's output must not steer the terminal
        print("  " + "".join(char if char.isprintable() else " " for char in line))


def _span(ranks: list[int]) -> str:
    return "-" if not ranks else str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}"


def _devices(gpus: list[str]) -> str:
    return ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus)) or "cpu"


def gather(cluster: Cluster, outcome: Outcome) -> dict[str, Any]:
    hosts, pending, launcher, deployed = [], [], None, cluster.name
    for name, result in sorted(outcome.results["flodl.cluster.status"].items()):
        if refusal := outcome.refusals.get(name):
            fault = refusal.findings[0].to_json()
            hosts.append({"host": name, "state": "unknown", "running": None, "staged": None, "fault": fault})
        elif standing := dict(result.get("standing", {})):
            deployed = result.get("cluster", deployed)
            launcher = standing.pop("launcher") or launcher
            pending += [{"host": name, "what": what} for what in standing.pop("pending")]
            hosts.append({"host": name, **standing})
    return {
        "format": 1,
        "cluster": deployed,
        "workload": "flodl",
        "hosts": hosts,
        "launcher": launcher,
        "pending": pending,
    }


def is_well(state: Mapping[str, Any]) -> bool:
    return all(host["state"] in _WELL and not host["fault"] for host in state["hosts"])


def print_agents(state: Mapping[str, Any]) -> None:
    if launcher := state["launcher"]:
        phase = "".join(filter(str.isprintable, str(launcher["phase"])))
        print(f"{state['cluster']}: the launcher's run is {phase}, with {len(launcher['members'])} host(s)")
    else:
        print(f"{state['cluster']}: no launcher answers")
    keys = ("host", "state", "running", "staged")
    print_table([list(keys), *([host[key] or "-" for key in keys] for host in state["hosts"])])
    for host in state["hosts"]:
        if host["fault"]:
            print(f"{host['host']}: {Finding.from_json(host['fault'])}")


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
