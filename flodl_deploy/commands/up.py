"""`up` and `down`: converge the cluster, and stop it."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import typer

from ..common import EnvOption, FileOption, JsonOption, load, print_json
from ..passthrough import with_flags
from ..report import print_table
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
) -> None:
    """Probe, plan, prepare and join every host."""
    flags = replace(flags, check=check)
    outcome = run_playbook("deploy", load(file, env), flags)
    report_deploy(outcome, json_output)
    raise typer.Exit(outcome.exit_code or int(check and bool(outcome.changed)))


def report_deploy(outcome: Outcome, json_output: bool) -> None:
    verdict = outcome.result("verdict") or {}
    if "hosts" not in verdict:
        listed = outcome.results["flodl.cluster.wait"]
        joined = {host for host, result in listed.items() if result.get("state")}
        rows = [
            {"host": host, "state": "joined" if host in joined else "stopped short"} for host in outcome.hosts
        ]
        verdict = {"hosts": rows, "serving": False, "notes": []}
    shown = {key: verdict[key] for key in ("hosts", "serving", "notes")}
    report(outcome, {**shown, "warnings": verdict.get("advice", [])}, json_output)


@with_flags()
def down(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
) -> None:
    """Stop the cluster, also across a reboot. Environments and weights stay."""
    outcome = run_playbook("teardown", load(file, env), flags)
    skipped = {
        host for host, ended in outcome.results["flodl.cluster.services"].items() if "left_out" in ended
    }
    rows = [{"host": host, "state": "skipped" if host in skipped else "down"} for host in outcome.hosts]
    report(outcome, {"hosts": rows}, json_output)
    raise typer.Exit(outcome.exit_code)


def report(outcome: Outcome, verdict: dict[str, Any], json_output: bool) -> None:
    outcome.explain()
    for row in verdict["hosts"]:
        row.update(changed=row["host"] in outcome.changed, notes=row.get("notes", []))
        if refusal := outcome.refusals.get(row["host"]):
            row.update(state="failed", findings=refusal.to_json()["findings"])
    if json_output:
        print_json(verdict)
        return
    rows = [
        [row["host"], row["state"], "changed" if row["changed"] else "no change"] for row in verdict["hosts"]
    ]
    print_table(rows)
    for row in verdict["hosts"]:
        for note in row["notes"]:
            print(f"{row['host']}: {note}")
    for note in verdict.get("notes", []):
        print(note)
