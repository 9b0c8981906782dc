"""`status` and `logs`: the controller's view, and a host's own."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import refuse

from ...config import Cluster
from ...config.workloads import WORKLOADS
from ..agents import ask_agents, metrics_of
from ..common import EnvOption, FileOption, JsonOption, RunOption, load, print_json, print_lines, progress
from ..controller import controller_client, load_deployed, state_of
from ..passthrough import with_flags
from ..run_log import follow_run, print_line
from ..runner import Flags, run_playbook
from ..views import view_of
from .results import require_runs


@with_flags(limit=False)
def status(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="For floDl: print Prometheus' metrics.")] = False,
) -> None:
    """Show how the cluster stands, and what is pending. Exits 1 if it cannot answer, has failed or hangs."""
    cluster = load_deployed(file, env, flags.inventories)
    if metrics and (json_output or not cluster.traits.asks_hosts):
        cause = "--metrics is for floDl's workload, which has no controller to serve them, and is not JSON."
        fix = "Leave out --json, or read the controller's /metrics."
        raise refuse("bad-request", cause, fix, permanent=True)
    state = ask_agents(cluster, flags) if cluster.traits.asks_hosts else _ask_controller(cluster)
    if metrics:
        print(*metrics_of(state), sep="\n")
        return
    view = view_of(state["workload"])
    if json_output:
        print_json(state)
    else:
        view.show({**state, "cluster": cluster.label} if state["cluster"] == cluster.name else state)
        for one in state.get("pending", ()):
            print(f"pending on {one['host']}: {one['what']}")
    raise typer.Exit(int(not view.is_good(state)))


def _ask_controller(cluster: Cluster) -> dict[str, Any]:
    with controller_client(cluster, asks=False) as client:
        state = state_of(client)
    if state.get("cluster") != cluster.name:
        owner = state.get("cluster", "another program")
        cause = f"The controller on that port belongs to {owner}, not {cluster.name}."
        raise refuse("not-a-controller", cause, "Give each cluster its own deploy.port.")
    if state.get("workload") not in WORKLOADS:
        cause = "The controller runs a workload that this version of flodl-deploy does not have."
        raise refuse("not-a-controller", cause, "Use the version that deployed it.")
    return state


@with_flags(limit=False)
def logs(
    flags: Flags,
    host: Annotated[str | None, typer.Argument(help="A host's name, or a node's addr.")] = None,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    lines: Annotated[
        int | None,
        typer.Option(
            "--lines", "-n", min=1, help="Last lines. Default: 100 of each service, or all of a run."
        ),
    ] = None,
    run: RunOption = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the run has ended.")] = False,
) -> None:
    """Print the ends of a host's logs, or what all ranks of a PyTorch run have printed."""
    if host is None or run or follow:
        cluster = load_deployed(file, env, flags.inventories)
        require_runs(cluster, "`logs` with no HOST, or with --run or --follow,")
        known = cluster.host(host) if host else None
        member = (known and known.join and known.join.host) or host
        show = print_json if json_output else print_line
        ended = follow_run(cluster, run, show=show, host=member, last=lines, follow=follow)
        if member and member not in ended["hosts"]:
            cause, fix = (
                f"{host} has had no part in run {ended['run']}.",
                f"Name one of {some(ended['hosts'])}.",
            )
            raise refuse("not-in-cluster", cause, fix, permanent=True)
        if follow:
            progress(
                f"Run {ended['run']}: {ended['outcome']}, exit {ended['exit']}. {ended['cause']}".rstrip()
            )
        return
    cluster = load(file, env, lenient=True)
    names = {node.addr: known.name for known in cluster.hosts for node in cluster.nodes_on(known.name)}
    name = names.get(host, host)
    if cluster.host(name) is None:
        fix = f"Name one of {', '.join(known.name for known in cluster.hosts)}."
        raise refuse("not-in-cluster", f"{host} is not a host of {cluster.path}.", fix, permanent=True)
    flags = replace(flags, limit=name)
    outcome = run_playbook("logs", cluster, flags, {"flodl_log_lines": lines or 100})
    if outcome.rc:
        outcome.explain()
        raise typer.Exit(outcome.exit_code)
    found = outcome.result("logs")["logs"]
    if json_output:
        print_json({"host": name, "logs": found})
    else:
        print_lines(
            "\n\n".join(f"== {service}\n{text}" for service, text in found.items()) or f"{name} has no logs."
        )
