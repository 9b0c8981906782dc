"""The parts that the workloads' views share, and how `status` finds a view."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from flodl_modules.module_utils.base.findings import Finding
from flodl_modules.module_utils.base.runs import CLEAN, RUNNING, Run

from ..config.workloads import FOLDER
from .common import harmless, print_lines, print_table


def view_of(workload: str) -> ModuleType:
    """Its `view.py`, loaded by its path: to import the packages around it would import every planner."""
    name = f"flodl_deploy.workloads.{workload}.view"
    spec = importlib.util.spec_from_file_location(name, FOLDER / workload / "view.py")
    assert spec and spec.loader
    view = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(view)
    return view


def print_hosts(state: Mapping[str, Any]) -> None:
    """A row for each host that was asked itself, and then their faults."""
    keys = ("host", "state", "running", "staged")
    print_table([list(keys), *([host[key] or "-" for key in keys] for host in state["hosts"])])
    for host in state["hosts"]:
        for fault in dict.fromkeys(
            map(Finding.from_json, filter(None, [host["fault"], *host.get("gpu_faults", ())]))
        ):
            print_lines(f"{host['host']}: {fault}")


def print_gpu_faults(state: Mapping[str, Any]) -> None:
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
            clock(run["at"]),
            span([rank["rank"] for rank in run["ranks"]]),
            ",".join(exit_text(rank["exit"]) for rank in run["ranks"]),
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


def exit_text(status: int | None) -> str:
    return "-" if status is None else f"signal {-status}" if status < 0 else str(status)


def span(ranks: list[int]) -> str:
    return "-" if not ranks else str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}"


def clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
