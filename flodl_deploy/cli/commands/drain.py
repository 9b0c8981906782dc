"""`drain` and `failback`: move layers off a node, and back to where the plan has them."""

from __future__ import annotations

import dataclasses
import time
from typing import Annotated

import typer

from flodl_modules.module_utils.base.findings import refuse

from ...config import Cluster, Node
from ..common import EnvOption, FileOption, JsonOption, load, note, print_json
from ..controller import controller_client, load_deployed
from ..passthrough import with_flags
from ..runner import Flags, Outcome, run_playbook
from .up import report_deploy

_POLL = 1.0


@with_flags(limit=False)
def drain(
    flags: Flags,
    node: Annotated[str, typer.Argument(help="A node's addr, or the name of a host for all its nodes.")],
    undo: Annotated[bool, typer.Option("--undo", help="Take a retired node back into the plan.")] = False,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
) -> None:
    """Move a node's layers to the others, failing no request. Refuses if they cannot hold the model."""
    cluster = load(file, env)
    nodes = _named(cluster, node)
    if undo and any(one.role == "draining" for one in nodes):
        cause = f"{cluster.path} itself gives {node} role: draining."
        raise refuse("conflict", cause, "Remove that, and run `fdl-deploy up`.", permanent=True)
    orders = {"flodl_drain": {one.addr: not undo for one in nodes}}
    outcome = run_playbook("deploy", cluster, flags, orders)
    if not undo and _failed_only_for_drained_host(cluster, nodes, outcome):
        host = nodes[0].host
        note(f"{host} cannot be reached, so it is retired in its absence. Take it out of the file next.")
        outcome = run_playbook("deploy", cluster, dataclasses.replace(flags, limit=f"all,!{host}"), orders)
    report_deploy(outcome, json_output)
    if undo and not outcome.rc:
        for addr in orders["flodl_drain"]:
            was_retired = addr in outcome.result("plan")["retired_before"]
            note(
                f"{addr} is back in the plan." if was_retired else f"{addr} was not retired: nothing to undo."
            )
    raise typer.Exit(outcome.exit_code)


def _named(cluster: Cluster, name: str) -> list[Node]:
    known = cluster.nodes
    if nodes := [node for node in known if name in (node.addr, node.host)]:
        return nodes
    fix = f"Name one of {', '.join(node.addr for node in known)}." if known else "Pass a file with nodes."
    raise refuse("not-in-cluster", f"{name} is not a node of {cluster.path}.", fix, permanent=True)


def _failed_only_for_drained_host(cluster: Cluster, nodes: list[Node], outcome: Outcome) -> bool:
    """Whether the deploy's one fault is that it cannot reach the host that it was to leave with no work."""
    host = nodes[0].host
    codes = {(name, one.code) for name, refusal in outcome.refusals.items() for one in refusal.findings}
    emptied = not cluster.controller_on(host) and len(cluster.nodes_on(host)) == len(nodes)
    return emptied and codes == {(host, "unreachable")}


def failback(file: FileOption = None, env: EnvOption = None, json_output: JsonOption = False) -> None:
    """After a failover, give every node its planned layers again. Requests in flight go on."""
    cluster = load_deployed(file, env)
    with controller_client(cluster, asks=True) as client:
        state, deadline = client.order("/failback"), time.monotonic() + cluster.stall_timeout
        while not all(one["serving"] and one["as_planned"] for one in state.get("pipelines", [state])):
            if time.monotonic() > deadline:
                cause = f"After {cluster.stall_timeout:.0f} s the planned nodes do not serve yet."
                raise refuse("not-serving", cause, "They may still be loading: see `fdl-deploy status`.")
            time.sleep(_POLL)
            state = client.state()
    if json_output:
        print_json(state)
    else:
        print(f"{cluster.name} serves as planned (epoch {state['epoch']}).")
