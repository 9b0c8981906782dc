"""What `status` prints for the workload `torch`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.findings import Finding
from flodl_modules.plugin_utils.run_report import headline

from .report import print_table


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
