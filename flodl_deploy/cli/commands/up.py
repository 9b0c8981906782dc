"""`up`: converge the cluster."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.findings import Finding

from ..common import (
    DiffOption,
    EnvOption,
    FileOption,
    ForgetOption,
    JsonOption,
    load,
    print_json,
    print_table,
)
from ..passthrough import with_flags
from ..runner import Flags, Outcome, run_playbook


@with_flags()
def up(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing; exit 1 if a host would change.")
    ] = False,
    diff: DiffOption = False,
    force: Annotated[
        bool, typer.Option("--force", help="Apply changes now: restart training, and wait for no request.")
    ] = False,
    new_token: Annotated[
        bool, typer.Option("--new-token", help="Replace the token that flodl-deploy has made.")
    ] = False,
    forget: ForgetOption = None,
) -> None:
    """Probe, plan, prepare and join every host."""
    flags = replace(flags, check=check, diff=diff)
    variables = {"flodl_force": force, "flodl_new_token": new_token, "flodl_forget": forget}
    outcome = run_playbook(
        "deploy", load(file, env), flags, {name: value for name, value in variables.items() if value}
    )
    report_deploy(outcome, json_output)
    rows = (outcome.result("verdict") or {}).get("hosts", ())
    differs = outcome.changed or any(row["state"] == "differs" for row in rows)
    raise typer.Exit(outcome.exit_code or int(check and bool(differs)))


def report_deploy(outcome: Outcome, json_output: bool) -> None:
    verdict = outcome.result("verdict") or {}
    if "hosts" not in verdict:
        listed = outcome.results["flodl.cluster.wait"]
        joined = {host for host, result in listed.items() if result.get("state")}
        rows = [
            {"host": host, "state": "joined" if host in joined else "stopped short"} for host in outcome.hosts
        ]
        verdict = {"hosts": rows, "serving": False, "notes": []}
        if not outcome.rc and outcome.results["flodl.cluster.drivers"]:  # only a check ends so
            verdict["notes"] = ["The rest of the deploy depends on the new GPU drivers, and was not checked."]
            for row in (row for row in verdict["hosts"] if row["host"] in outcome.changed):
                row.update(state="differs", notes=outcome.steps[row["host"]])
    ends = (result.get("rollback") for result in outcome.results["flodl.cluster.rollback"].values())
    rollback: dict[str, Any] = next(filter(None, ends), {"restored": [], "findings": []})
    if rollback["findings"]:
        verdict["serving"] = rollback["serving"]
        verdict["notes"] = [str(Finding.from_json(finding)) for finding in rollback["findings"]]
        for row in verdict["hosts"]:
            row["state"] = "restored" if row["host"] in rollback["restored"] else "stopped short"
    shown = {key: verdict[key] for key in ("hosts", "serving", "notes")}
    shown.update(pending=verdict.get("pending", []), restored=rollback["restored"])
    report(outcome, {**shown, "warnings": verdict.get("advice", [])}, json_output)


def _change(row: dict[str, Any]) -> str:
    if not row["changed"]:
        return "no change"
    return "would change" if row["state"] == "differs" else "changed"


def report(outcome: Outcome, verdict: dict[str, Any], json_output: bool) -> None:
    outcome.explain()
    for row in verdict["hosts"]:
        row.update(changed=row["host"] in outcome.changed, notes=row.get("notes", []))
        row.setdefault("steps", outcome.steps[row["host"]])
        if outcome.diffs is not None:
            row["diff"] = outcome.diffs[row["host"]]
        if refusal := outcome.refusals.get(row["host"]):
            row.update(state="failed", findings=refusal.to_json()["findings"])
    if json_output:
        print_json(verdict)
        return
    for row in verdict["hosts"]:
        if row.get("diff"):
            print(f"=== {row['host']}\n{row['diff']}")
    rows = [[row["host"], row["state"], _change(row)] for row in verdict["hosts"]]
    print_table(rows)
    for row in verdict["hosts"]:
        done = [step for step in row["steps"] if "diff" in row and step not in row["notes"]]
        for note in (*done, *row["notes"]):
            print(f"{row['host']}: {note}")
    for note in verdict.get("notes", []):
        print(note)
