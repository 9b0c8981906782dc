"""`start`: close a manual window, or begin another run."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

from flodl_modules.module_utils.agent.launcher import member_gone
from flodl_modules.module_utils.base.findings import Refusal, refuse

from ...config import Cluster
from ...planning.run_report import headline
from ..agents import ask_agents
from ..common import EnvOption, FileOption, JsonOption, note, print_json
from ..controller import controller_client, load_deployed
from ..passthrough import with_flags
from ..runner import Flags, run_playbook


@with_flags(limit=False)
def start(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    again: Annotated[
        bool, typer.Option("--again", help="Begin a new run, after one that is done or has failed.")
    ] = False,
) -> None:
    """Begin now with the hosts that have joined. For a file with `start: manual` or `hybrid`."""
    cluster = load_deployed(file, env, flags.inventories)
    if again and cluster.traits.serves:
        raise typer.BadParameter("--again is for the workload torch: a pipeline has no runs.")
    if cluster.traits.has_launcher:
        if again:
            raise typer.BadParameter("--again is for the workload torch: start floDl's launcher again.")
        return _start_launcher(cluster, flags, json_output)
    with controller_client(cluster, asks=True) as client:
        state = client.order("/start/again" if again else "/start")
    if json_output:
        print_json(state)
    else:
        print(f"{cluster.name}: {headline(state) if 'run' in state else 'the window is closed'}")


def _start_launcher(cluster: Cluster, flags: Flags, json_output: bool) -> None:
    """floDl's launcher would start with a dead member too, so each host is asked first."""
    state = ask_agents(cluster, flags)
    if state["gone"]:
        raise Refusal(map(member_gone, state["gone"]))
    callers = sorted(
        (row for row in state["hosts"] if row["reaches"]), key=lambda row: row["state"] != "joined"
    )
    if not callers:
        cause = "No launcher answers any host of the file that has an agent."
        raise refuse("no-window", cause, "Start floDl's launcher, and see `fdl-deploy status`.")
    ours = {row["member"] for row in state["hosts"]}
    if others := [one["host"] for one in state["launcher"]["members"] if one["host"] not in ours]:
        note(f"warning: no agent of this file stands for the members {others}, so they were not checked.")
    outcome = run_playbook("start", cluster, replace(flags, limit=callers[0]["host"]))
    if outcome.rc:
        outcome.explain()
        raise typer.Exit(outcome.exit_code)
    reply = outcome.result("start")["reply"]
    if json_output:
        print_json(reply)
    else:
        print(f"{cluster.label}: the run starts with {reply['joined_ranks']} rank(s)")
