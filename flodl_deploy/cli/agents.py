"""How a cluster with no controller of ours stands, such as floDl's. Each host is asked."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import typer

from flodl_modules.module_utils.agent.launcher import is_open, lists

from ..config import Cluster
from .runner import Flags, Outcome, run_playbook


def ask_agents(cluster: Cluster, flags: Flags) -> dict[str, Any]:
    outcome = run_playbook("status", cluster, flags)
    if outcome.rc and not outcome.results["flodl.cluster.status"]:
        outcome.explain()
        raise typer.Exit(outcome.exit_code)
    return gather(cluster, outcome)


def gather(cluster: Cluster, outcome: Outcome) -> dict[str, Any]:
    """`gone` names the members of an open window whose agent is not admitted, or does not answer."""
    hosts, pending, runs, seen, deployed = [], [], [], [], cluster.name
    for name, result in sorted(outcome.results["flodl.cluster.status"].items()):
        host = cluster.host(name)
        member = (host and host.join and host.join.host) or name
        row: dict[str, Any] = {
            "host": name,
            "state": "unknown",
            "member": member,
            "running": None,
            "staged": None,
        }
        if refusal := outcome.refusals.get(name):
            hosts.append({**row, "fault": refusal.findings[0].to_json(), "reaches": False, "listed": None})
        elif standing := dict(result.get("standing", {})):
            deployed, launcher = result.get("cluster", deployed), standing.pop("launcher")
            seen += [launcher] if launcher else []
            pending += [{"host": name, "what": what} for what in standing.pop("pending")]
            runs += [{**run, "host": name} for run in standing.pop("runs")]
            # By its own look, as it may have joined before another host looked.
            listed = lists(launcher, standing["member"]) if launcher else None
            hosts.append({**row, **standing, "reaches": bool(launcher), "listed": listed})
    launcher = max(seen, key=lambda state: len(state["members"]), default=None)
    gone = []
    for row in hosts:
        listed = row.pop("listed")
        listed = lists(launcher, row["member"]) if listed is None else listed
        gone += [row["member"]] if is_open(launcher) and listed and row["state"] != "joined" else []
    return {
        "format": 1,
        "cluster": deployed,
        "workload": cluster.workload,
        "hosts": hosts,
        "launcher": launcher,
        "gone": gone,
        "runs": runs,
        "pending": pending,
    }


def metrics_of(state: Mapping[str, Any]) -> Iterator[str]:
    """Lines in Prometheus' text format, under the names that our controllers give a sick card."""
    hosts = state["hosts"]
    faults = Counter((host["host"], one["code"]) for host in hosts for one in host.get("gpu_faults", ()))
    gauges: dict[str, list[tuple[dict[str, str], int]]] = {
        "host_state": [({"host": host["host"], "state": host["state"]}, 1) for host in hosts],
        "gpu_sick": [({}, len({host for host, _ in faults}))],
        "gpu_faults": [({"host": host, "addr": host, "code": code}, n) for (host, code), n in faults.items()],
    }
    for name, samples in gauges.items():
        yield f"# TYPE flodl_{name} gauge"
        for own, value in samples:
            labels = {"cluster": state["cluster"], **own}.items()
            text = ",".join(f"{key}={json.dumps(label, ensure_ascii=False)}" for key, label in labels)
            yield f"flodl_{name}{{{text}}} {value}"
