"""`status` and `logs`: the controller's view, and a host's own."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

from flodl_modules.module_utils.findings import refuse

from ..access import controller_client
from ..cohort_report import print_cohort
from ..common import EnvOption, FileOption, JsonOption, load, print_json
from ..passthrough import with_flags
from ..pipeline_view import print_pipeline
from ..runner import Flags, run_playbook


def status(file: FileOption = None, env: EnvOption = None, json_output: JsonOption = False) -> None:
    """Show the controller's view. Exits 1 when the model cannot answer, or a run has failed."""
    cluster = load(file, env)
    with controller_client(cluster, asks=False) as client:
        state = client.state()
    if state.get("cluster") != cluster.name:
        owner = state.get("cluster", "another program")
        cause = f"The controller on that port belongs to {owner}, not {cluster.name}."
        raise refuse("not-a-controller", cause, "Give each cluster its own deploy.port.")
    if state["workload"] == "torch":
        (print_json if json_output else print_cohort)(state)
        raise typer.Exit(int(state["phase"] == "failed"))
    if json_output:
        print_json(state)
    else:
        print_pipeline(state)
    raise typer.Exit(0 if state["serving"] else 1)


@with_flags(limit=False)
def logs(
    flags: Flags,
    host: Annotated[str, typer.Argument(help="A host's name, or a node's addr.")],
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="Lines of each service's log.")] = 100,
) -> None:
    """Print the ends of a host's logs."""
    cluster = load(file, env)
    names = {node.addr: known.name for known in cluster.hosts for node in cluster.nodes_on(known.name)}
    name = names.get(host, host)
    if cluster.host(name) is None:
        fix = f"Name one of {', '.join(known.name for known in cluster.hosts)}."
        raise refuse("not-in-cluster", f"{host} is not a host of {cluster.path}.", fix, permanent=True)
    flags = replace(flags, limit=name)
    outcome = run_playbook("logs", cluster, flags, {"flodl_log_lines": lines})
    if outcome.rc:
        outcome.explain()
        raise typer.Exit(outcome.exit_code)
    found = outcome.result("logs")["logs"]
    if json_output:
        print_json({"host": name, "logs": found})
    else:
        print(
            "\n\n".join(f"== {service}\n{text}" for service, text in found.items())
            or f"{name} has no logs yet."
        )
