"""What `status` prints of a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.base.findings import Finding, gb

from ...cli.common import print_lines, print_table
from ...cli.views import clock, print_gpu_faults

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


def is_good(state: Mapping[str, Any]) -> bool:
    return bool(state["serving"])


def show(state: Mapping[str, Any]) -> None:
    pipelines = state.get("pipelines", [state])  # an older controller has one, and no such list
    for index, one in enumerate(pipelines):
        print(end="\n" * bool(index))
        copies = sum(one["names"][0] in other["names"] for other in pipelines) if pipelines[1:] else 1
        _print_copy(state["cluster"], one, copies)
    print_gpu_faults(state)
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
        print_table([[clock(one["at"]), one["kind"], one["text"]] for one in state["events"][-EVENTS_SHOWN:]])
    for fault in filter(
        None, [*(one["error"] for one in pipelines), (state.get("refused_plan") or {}).get("fault")]
    ):
        print_lines(f"\n{Finding.from_json(fault)}")
    for refusal in [] if all(one["serving"] for one in pipelines) else state["refusals"]:
        print_lines(f"refused {refusal['addr']}: {refusal['cause']}")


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
