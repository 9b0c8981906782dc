"""Notes on each host, for the verdict: the files that tasks set aside, and in check mode what they would do.

The notes lie in the run's own temporary folder, so no role has to register anything for them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ansible import constants

from ..module_utils.base.findings import Refusal
from ..module_utils.base.layout import path_name

GROUNDWORK = ("packages", "access", "access_grant", "data")  # what the later tasks need, even to look


def run_folder() -> Path:
    """Private to one Ansible run, which removes it. Check mode writes nowhere else."""
    return Path(constants.DEFAULT_LOCAL_TMP)


def _file(host: str) -> Path:
    return run_folder() / f"forecast-{path_name(host)}"


def _entries(host: str) -> list[dict[str, Any]]:
    return list(map(json.loads, _file(host).read_text().splitlines())) if _file(host).exists() else []


def reported(task: Any, host: str, result: dict[str, Any]) -> dict[str, Any]:
    """The task's result, with its steps as the diff where it has no better one."""
    if result.get("failed") or task.changed_when == [False]:  # the latter only looks ahead
        return result
    if "steps_by_host" in result:  # they are other hosts', and reach the verdict by themselves
        return result
    steps = list(result.get("steps") or [task.name]) if result["changed"] else []
    notes = {"saved": [] if task.delegate_to else result.get("saved")}
    if task.check_mode:
        notes |= {"steps": steps, "doubts": result.get("doubts"), "restarts": result.get("restarts")}
    if notes := {kind: texts for kind, texts in notes.items() if texts}:
        with _file(host).open("a") as stream:
            stream.write(json.dumps({"action": task.action.rpartition(".")[2], **notes}) + "\n")
    if task.diff and steps and not result.get("diff"):
        return {**result, "diff": {"prepared": "\n".join(steps)}}
    return result


def noted(host: str, kind: str) -> list[str]:
    """The host's `steps`, `doubts`, `restarts` or `saved` files so far."""
    return [text for entry in _entries(host) for text in entry.get(kind, ())]


def is_due(host: str, actions: Collection[str]) -> bool:
    """Whether one of these would have changed the host by now."""
    return any("steps" in entry and entry["action"] in actions for entry in _entries(host))


def lacks_groundwork(refusal: Refusal) -> bool:
    """Whether it may be for want of a program, a key or a mount."""
    return refusal.findings[0].code.startswith(("program-missing", "binary-missing", "far-", "fetch-"))


def after_groundwork(
    task: Any, host: str, look: Callable[[], dict[str, Any]], otherwise: Mapping[str, Any]
) -> dict[str, Any]:
    """What `look` finds. In check mode it may lack what the run would have put there by now."""
    try:
        return look()
    except Refusal as refusal:
        if task.check_mode and lacks_groundwork(refusal) and is_due(host, GROUNDWORK):
            return dict(otherwise)
        raise


def foreseen(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The verdict's rows. A doubt counts as drift where no step, on any host, may settle it."""
    idle = not any(noted(row["host"], "steps") for row in rows)
    foreseen_rows = []
    for row in rows:
        steps, doubts, restarts = (noted(row["host"], kind) for kind in ("steps", "doubts", "restarts"))
        state = "differs" if steps or (doubts and idle) else row["state"]
        notes = [*steps, *doubts, *row["notes"]]
        foreseen_rows.append({**row, "state": state, "steps": steps, "restarts": restarts, "notes": notes})
    return foreseen_rows


def restarts_note(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    differing = [row for row in rows if row["state"] == "differs"]
    names = [f"{service} on {row['host']}" for row in differing for service in row["restarts"]]
    return [f"would restart: {', '.join(names) or 'nothing that runs'}"] if differing else []
