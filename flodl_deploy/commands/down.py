"""`down`: stop the cluster, and remove it."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.plugin_utils.config import Cluster
from flodl_modules.plugin_utils.fleet.rows import with_departed

from ..access import controller_client
from ..common import EnvOption, FileOption, JsonOption, load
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
) -> None:
    """Stop the cluster, also across a reboot. Without --purge, all files stay."""
    cluster = load(file, env)
    outcome = run_playbook("teardown", cluster, replace(flags, check=check), {"flodl_purge": purge})
    rows = []
    for host in outcome.hosts:
        ended: dict[str, Any] = outcome.results["flodl.cluster.teardown"].get(host, {})
        steps, state = ended.get("steps", []), "purged" if purge else "down"
        state = "skipped" if "left_out" in ended else "differs" if check and steps else state
        notes = [*(steps if check else ()), *ended.get("stays", ())]
        if ended.get("absent") and not steps:
            notes.append(f"nothing of the cluster {cluster.name} is installed under {ended['absent']}")
            if cluster.controller and cluster.controller.host == host and _answers(cluster):
                outcome.rc, outcome.refusals[host] = 1, _elsewhere(cluster, host)
        rows.append({"host": host, "state": state, "steps": steps, "notes": notes})
    rows = with_departed(rows, [outcome.result("departed")], check=check)
    forgotten = (outcome.result("forget") or {}).get("steps", [])
    notes = [f"control node: {step}" for step in forgotten if check]
    report(outcome, {"hosts": rows, "notes": notes}, json_output)
    raise typer.Exit(outcome.exit_code or int(check and bool(outcome.changed)))


def _answers(cluster: Cluster) -> bool:
    try:
        with controller_client(cluster, asks=False) as client:
            return bool(client.state().get("cluster") == cluster.name)
    except Refusal:
        return False


def _elsewhere(cluster: Cluster, host: str) -> Refusal:
    cause = f"A controller of {cluster.name} still answers on {host}, from another folder or as another user."
    fix = "Set deploy.home or FLODL_HOME, and deploy.user, as they were for the deploy. Then run this again."
    return refuse("still-running", cause, fix, permanent=True)
