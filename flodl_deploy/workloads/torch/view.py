"""What `status` prints of a PyTorch cluster."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from flodl_modules.module_utils.base.findings import Finding

from ...cli.common import harmless, print_lines, print_table
from ...cli.views import clock, exit_text, print_gpu_faults, print_runs, span
from ...planning.run_report import headline


def is_good(state: Mapping[str, Any]) -> bool:
    return state["phase"] != "failed" and not (state.get("hang") or state.get("copy_faults"))


def show(state: Mapping[str, Any]) -> None:
    print(f"{state['cluster']}: {headline(state)}")
    if state["cap_remaining_secs"] is not None:
        soon = state["start_mode"] != "manual" and not state["cohort"] and state["window_remaining_secs"]
        closes = f"closes on a quorum in {soon} s, and " if soon else ""
        print(f"The window {closes}expires in {state['cap_remaining_secs']} s.")
    rows = [
        [one["host"], one["addr"], span(one["ranks"]), one["libtorch"], _devices(one["gpus"]), one["state"]]
        for one in state["members"]
    ]
    listed = {one["host"] for one in state["members"]}
    absent = dict.fromkeys([*state["absent"], *(one["host"] for one in state["cohort"])])
    rows += [[host, "-", "-", "-", "-", "absent"] for host in absent if host not in listed]
    print_table([["host", "address", "ranks", "torch", "devices", "state"], *rows])
    print_gpu_faults(state)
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
            exit_text(run["exit"]),
            clock(run["began"]),
            *(text or "-" for text in (run["source"], shlex.join(run["args"]), run["folder"])),
        ]
        for run in runs
    ]
    if rows:
        print()
        print_table([["run", "outcome", "exit", "began", "source", "arguments", "folder"], *rows])


def _devices(gpus: list[str]) -> str:
    return ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus)) or "cpu"
