"""`down`: stop the cluster, and remove it."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import typer

from ...fleet.roster import with_departed
from ..common import EnvOption, FileOption, ForgetOption, JsonOption, load
from ..passthrough import with_flags
from ..runner import Flags, run_playbook
from .up import report


@with_flags()
def down(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    purge: Annotated[
        bool, typer.Option("--purge", help="Also remove what we installed. Data and checkpoints stay.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing; exit 1 if a host would change.")
    ] = False,
    forget: ForgetOption = None,
) -> None:
    """Stop the cluster, also across a reboot. Without --purge, all files stay."""
    cluster = load(file, env, lenient=True)
    variables = {"flodl_purge": purge, "flodl_forget": forget or []}
    outcome = run_playbook("teardown", cluster, replace(flags, check=check), variables)
    rows = []
    for host in outcome.hosts:
        ended: dict[str, Any] = outcome.results["flodl.cluster.teardown"].get(host, {})
        steps, state = ended.get("steps", []), "purged" if purge else "down"
        state = "skipped" if "left_out" in ended else "differs" if check and steps else state
        notes = [*(steps if check else ()), *ended.get("stays", ())]
        if ended.get("absent") and not steps:
            notes.append(f"nothing of the cluster {cluster.name} is installed under {ended['absent']}")
            notes += [f"{other} runs on, and was left alone" for other in ended.get("neighbours", ())]
        rows.append({"host": host, "state": state, "steps": steps, "notes": notes})
    rows = with_departed(rows, [outcome.result("departed")], check=check)
    forgotten = (outcome.result("forget") or {}).get("steps", [])
    notes = [f"control node: {step}" for step in forgotten if check]
    report(outcome, {"hosts": rows, "notes": notes}, json_output)
    raise typer.Exit(outcome.exit_code or int(check and bool(outcome.changed)))
