"""Says in one line what state the run of a torch cluster is in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse


def judge_run(state: Mapping[str, Any], *, discovery: bool) -> str:
    """One line for the verdict. A run that has failed, or can never begin, is refused."""
    if state["phase"] == "failed":
        raise Refusal([Finding.from_json(state["error"])], log=state["traceback"] or "")
    ranks, quorum = state["joined_ranks"], state["min_rank_start"]
    if state["phase"] == "waiting" and ranks < quorum and not (discovery or state["absent"]):
        cause = f"Every host has joined, with {ranks} rank(s) in all, and min_rank_start is {quorum}."
        raise refuse("no-quorum", cause, "Lower it, or add hosts.", permanent=True)
    return headline(state)


def headline(state: Mapping[str, Any]) -> str:
    """The run's phase in words, from the controller's /state.json."""
    phase, ranks = state["phase"], sum(len(one["ranks"]) for one in state["cohort"])
    hosts = len(state["cohort"])
    joined = f"{state['joined_ranks']} rank(s) have joined, and a quorum is {state['min_rank_start']}"
    details = {
        "waiting": f"is waiting: {joined}",
        "staging": f"is staging: {joined}; `fdl-deploy start` begins it",
        "forming": "is forming",
        "training": f"is training in epoch {state['epoch']}: {ranks} rank(s) on {hosts} host(s)",
        "done": "is done; `fdl-deploy start --again` begins a new one",
        "failed": "has failed",
    }
    if state.get("cancelled"):
        details.update(training="is being cancelled", done="was cancelled; `fdl-deploy run` begins a new one")
    tries = f" ({state['failures']} of {state['max_tries']} tries have failed)" if state["failures"] else ""
    hang = ", and makes no progress" if state.get("hang") else ""
    return f"run {state['run']} {details[phase]}{hang}{tries}"
