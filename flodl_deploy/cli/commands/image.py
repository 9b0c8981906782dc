"""`image`: bake hosts into golden images."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.findings import refuse

from ..common import DiffOption, EnvOption, FileOption, JsonOption, load
from ..passthrough import with_flags
from ..runner import Flags, Outcome, run_playbook
from .up import report


@with_flags()
def image(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    seal: Annotated[
        bool, typer.Option("--seal", help="Then remove the builder's identity, keys and logs, for good.")
    ] = False,
    this_machine: Annotated[
        bool, typer.Option("--this-machine", help="Let --seal apply to the machine that runs this command.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing; exit 1 if a builder would change.")
    ] = False,
    diff: DiffOption = False,
) -> None:
    """Bake a host into an image whose clones join by themselves."""
    if this_machine and not seal:
        raise refuse(
            "bad-request", "--this-machine goes with --seal.", "Give both, or neither.", permanent=True
        )
    flags = replace(flags, check=check, diff=diff)
    variables = {"flodl_seal": seal, "flodl_seal_this_machine": this_machine}
    outcome = run_playbook("image", load(file, env), flags, variables)
    report(outcome, {"hosts": [_row(outcome, host, check) for host in outcome.hosts]}, json_output)
    raise typer.Exit(outcome.exit_code or int(check and bool(outcome.changed)))


def _row(outcome: Outcome, host: str, check: bool) -> dict[str, Any]:
    baked, sealed = (outcome.results[f"flodl.cluster.{step}"].get(host, {}) for step in ("image", "seal"))
    if "variants" not in baked:
        return {"host": host, "state": "stopped short"}
    row = {"host": host, "state": "baked", "variants": baked["variants"], "notes": baked["notes"]}
    if check:
        steps = outcome.steps[host]
        return {**row, "state": "differs" if host in outcome.changed else "unchanged", "notes": steps}
    if "steps" in sealed:
        return {**row, "state": "sealed", "notes": [*baked["notes"], "Switch it off and save its disk."]}
    return row
