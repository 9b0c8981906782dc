"""`plan`: who gets which layers, and why."""

from __future__ import annotations

from typing import Any

import typer

from flodl_modules.module_utils.findings import gb

from ..common import (
    AskVaultOption,
    BecomeOption,
    EnvOption,
    FileOption,
    InventoryOption,
    JsonOption,
    VaultFileOption,
    VaultIdOption,
    VerboseOption,
    load,
    print_json,
)
from ..report import print_table
from ..runner import Flags, run_playbook

REASONS = {
    "ram_balanced": "in proportion to each node's memory",
    "manual": "as the file says",
    "throughput": "in proportion to each host's memory speed",
    "auto": "in proportion to each host's memory speed",
}


def plan(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    inventory: InventoryOption = None,
    ask_become_pass: BecomeOption = False,
    ask_vault_pass: AskVaultOption = False,
    vault_password_file: VaultFileOption = None,
    vault_id: VaultIdOption = None,
    verbose: VerboseOption = 0,
) -> None:
    """Show who gets which layers, and what a deploy would do. Changes no host."""
    flags = Flags(inventory, None, ask_become_pass, ask_vault_pass, vault_password_file, vault_id, verbose)
    outcome = run_playbook("plan", load(file, env), flags)
    if outcome.rc:
        outcome.explain()
        raise typer.Exit(outcome.exit_code)
    made = outcome.result("plan")
    shown = {key: made.get(key) for key in ("model", "policy", "context", "max_requests", "kept", "stages")}
    shown["steps"] = {host: work["prepare"] + work["activate"] for host, work in made["hosts"].items()}
    if json_output:
        print_json(shown)
    elif shown["stages"]:
        _print_plan(shown)
    else:
        print("The file has no pipeline, so there are no layers to place.")


def _print_plan(made: dict[str, Any]) -> None:
    model = made["model"]
    commit = f" at {model['commit'][:12]}" if model["commit"] else ""
    room = f"{made['max_requests']} requests of {made['context']} tokens"
    print(f"{model['name']}{commit}: {model['layers']} layers, {room}")
    how = "as already deployed" if made["kept"] else REASONS[made["policy"]]
    print(f"Placed {how} ({made['policy']}).\n")
    keys = ("addr", "host", "layers", "precision", "device")
    rows = [[*map(stage.get, keys), gb(stage["bytes"]), gb(stage["budget"])] for stage in made["stages"]]
    print_table([["node", *keys[1:], "needs", "may take"], *rows])
    print()
    for host, steps in made["steps"].items():
        print(f"{host}: {', '.join(steps) or 'nothing to do'}")
