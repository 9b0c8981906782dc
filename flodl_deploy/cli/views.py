"""What `status` prints for each workload."""

from __future__ import annotations

import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any

from flodl_modules.module_utils.agent.launcher import member_gone
from flodl_modules.module_utils.base.findings import Finding, gb
from flodl_modules.module_utils.base.runs import CLEAN, RUNNING, Run

from ..planning.run_report import headline
from .common import harmless, print_lines, print_table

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
    absent = dict.fromkeys([*state["absent"], *(one["host"] for one in state["cohort"])])
    rows += [[host, "-", "-", "-", "-", "absent"] for host in absent if host not in listed]
    print_table([["host", "address", "ranks", "torch", "devices", "state"], *rows])
    _print_gpu_faults(state)
    for refusal in state["refusals"]:
        print_lines(f"refused {refusal['addr']}: {refusal['cause']} [{refusal['code']}]")
    if state["error"]:
        print_lines(Finding.from_json(state["error"]))
    for host, why in state.get("copy_faults", {}).items():
        print(f"{host}: {harmless(why)}")
    if hang := state.get("hang"):
        print_lines(Finding.from_json(hang))
    print_lines((hang["stacks"] if hang else state["traceback"]) or "", "  ")
    print_runs(state.get("runs", ()), with_lines=not state["traceback"])
    _print_history(state.get("history", ()))


def _print_history(runs: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        [
            str(run["run"]),
            run["outcome"],
            _exit(run["exit"]),
            _clock(run["began"]),
            *(text or "-" for text in (run["source"], shlex.join(run["args"]), run["folder"])),
        ]
        for run in runs
    ]
    if rows:
        print()
        print_table([["run", "outcome", "exit", "began", "source", "arguments", "folder"], *rows])


def _print_gpu_faults(state: Mapping[str, Any]) -> None:
    for fault in state.get("gpu_faults", ()):
        print_lines(f"sick GPU on {fault['addr']}: {Finding.from_json(fault)}")


def print_runs(runs: Sequence[Run], *, with_lines: bool = True) -> None:
    """A row for each host in each run. Then the cause and last lines of a host's newest, unless clean."""
    if not runs:
        return
    rows = [
        [
            str(run["run"]),
            run["host"],
            run["outcome"],
            _clock(run["at"]),
            _span([rank["rank"] for rank in run["ranks"]]),
            ",".join(_exit(rank["exit"]) for rank in run["ranks"]),
        ]
        for run in runs
    ]
    print()
    print_table([["run", "host", "outcome", "at", "rank ids", "exits"], *rows])
    for run in {run["host"]: run for run in runs}.values() if with_lines else ():
        if run["outcome"] not in (CLEAN, RUNNING):
            print(f"{run['host']}, run {run['run']}: {harmless(run['cause'])}")
            for line in run["lines"]:
                print("  " + harmless(line))


def _exit(status: int | None) -> str:
    return "-" if status is None else f"signal {-status}" if status < 0 else str(status)


def _span(ranks: list[int]) -> str:
    return "-" if not ranks else str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}"


def _devices(gpus: list[str]) -> str:
    return ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus)) or "cpu"


def print_agents(state: Mapping[str, Any]) -> None:
    if launcher := state["launcher"]:
        phase = harmless(str(launcher["phase"]))
        print(f"{state['cluster']}: the launcher's run is {phase}, with {len(launcher['members'])} host(s)")
        if phase == "staging" and not state["gone"]:
            print("It has its quorum. `fdl-deploy start` closes the window.")
    else:
        print(f"{state['cluster']}: no host reaches a launcher")
    keys = ("host", "state", "running", "staged")
    print_table([list(keys), *([host[key] or "-" for key in keys] for host in state["hosts"])])
    for host in state["hosts"]:
        for fault in dict.fromkeys(
            map(Finding.from_json, filter(None, [host["fault"], *host.get("gpu_faults", ())]))
        ):
            print_lines(f"{host['host']}: {fault}")
    explained = {host["member"] for host in state["hosts"] if host["state"] == "refused"}
    for member in state["gone"]:
        if member not in explained:
            print(member_gone(member))
    print_runs(state["runs"])


def _print_copy(cluster: str, state: Mapping[str, Any], copies: int) -> None:
    serving = "is serving" if state["serving"] else "is not serving"
    name, requests = (
        state["model"]["name"],
        "{running} running, {waiting} waiting".format(**state["requests"]),
    )
    if state.get("names", [name]) != [name]:
        name += f" as {', '.join(state['names'])}"
    if copies > 1:
        name += f", copy {state['copy']} of {copies}"
    figures = f"epoch {state['epoch']}; failovers: {state['failovers']}; requests: {requests}"
    print(f"{cluster} {serving} {name} ({figures})")
    print_table([_HEADING, *map(_row, state["stages"])])
    if (cache := state.get("cache")) and cache["blocks"]:
        used, size, cached = (cache[key] * cache["block_tokens"] for key in ("used", "blocks", "cached"))
        drafts = "{accepted} of {drafted}".format(**state["drafts"])
        print(
            f"KV cache: {used} of {size} tokens in use, {cached} kept as prefixes; "
            f"preemptions: {cache['preemptions']}; drafted tokens accepted: {drafts}"
        )
    if draft := state.get("draft_model"):
        place = "is on {addr}; its tokens accepted: {accepted} of {drafted}"
        print(
            ("Draft model: {name} " + (place if draft["addr"] else "is not in use: {reason}")).format(**draft)
        )


def print_pipeline(state: Mapping[str, Any]) -> None:
    pipelines = state.get("pipelines", [state])  # an older controller has one, and no such list
    for index, one in enumerate(pipelines):
        print(end="\n" * bool(index))
        copies = sum(one["names"][0] in other["names"] for other in pipelines) if pipelines[1:] else 1
        _print_copy(state["cluster"], one, copies)
    _print_gpu_faults(state)
    if pair := state.get("controllers"):
        print("Controllers: " + ", ".join(f"{one['host']} is {one['state']}" for one in pair))
    if not state["as_planned"]:
        print("A failover is in force. `fdl-deploy failback` returns to the plan.")
    if holding := state.get("holding"):
        is_lost = any(one["state"] == "absent" for one in pair or ())
        why = "The other controller is silent" if is_lost else "A deploy restarts the controller"
        print(f"{why}, and {holding['requests']} request(s) are held meanwhile.")
    if state["events"]:
        print()
        print_table(
            [[_clock(one["at"]), one["kind"], one["text"]] for one in state["events"][-EVENTS_SHOWN:]]
        )
    for fault in filter(
        None, [*(one["error"] for one in pipelines), (state.get("refused_plan") or {}).get("fault")]
    ):
        print_lines(f"\n{Finding.from_json(fault)}")
    for refusal in [] if all(one["serving"] for one in pipelines) else state["refusals"]:
        print_lines(f"refused {refusal['addr']}: {refusal['cause']}")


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
