"""How the last training runs ended on each host. floDl's agent and the torch controller keep this list."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Mapping, Sequence, TypedDict

from .files import write_json
from .findings import Refusal, refuse
from .layout import FORMAT, NUMBER, read_stored

RUNNING, CLEAN, DEGRADED, FAILED = "running", "clean", "degraded", "failed"
RUNS_KEPT = 5
LINES_KEPT, LINE_CHARS = 10, 300


class Rank(TypedDict):
    rank: int
    exit: int | None  # negative for a signal; None where it is not known


class Run(TypedDict):
    """One host's part in one run."""

    run: int
    host: str
    outcome: str
    at: float  # when it ended, or began if it has not
    cause: str  # empty for a clean one
    ranks: list[Rank]
    lines: list[str]  # the last that its ranks printed


_RANK = {"rank": int, "exit": (int, None)}
_RUN = {"run": int, "host": str, "outcome": str, "at": NUMBER, "cause": str, "ranks": [_RANK], "lines": [str]}


def read_runs(state: Path, workload: str) -> list[Run]:
    """Oldest first. Those of a workload that the cluster had before do not count."""
    stored = read_stored(state / "runs.json", {"workload": str, "runs": [_RUN]}, entries="runs") or {}
    return list(stored["runs"]) if stored.get("workload") == workload else []


def record_runs(state: Path, workload: str, new: Sequence[Run]) -> None:
    """Adds them, in place of any of the same number. A full disk must not end a job, so it is passed over."""
    numbers = {one["run"] for one in new}
    with contextlib.suppress(OSError):
        runs = [*(one for one in read_runs(state, workload) if one["run"] not in numbers), *new]
        kept = list(dict.fromkeys(one["run"] for one in runs))[-RUNS_KEPT:]
        record = {"format": FORMAT, "workload": workload, "runs": [one for one in runs if one["run"] in kept]}
        write_json(state / "runs.json", record, 0o600)


def no_such_run(number: int | None, kept: Sequence[Mapping[str, Any]]) -> Refusal:
    """For a run that is not among those `kept`, oldest first. None stands for the latest."""
    cause = "No run has begun." if number is None else f"Run {number} has not begun, or is no longer kept."
    fix = f"Name one from {kept[0]['run']} to {kept[-1]['run']}." if kept else "See `fdl-deploy status`."
    return refuse("no-such-run", cause, fix)
