"""What `status` says of floDl's workload, which has no controller of ours: each host's own word."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.findings import Finding
from flodl_modules.plugin_utils.config import Cluster

from .report import print_table
from .runner import Outcome

_WELL = ("joined", "dialing", "resting", "preparing", "starting")


def gather(cluster: Cluster, outcome: Outcome) -> dict[str, Any]:
    hosts, pending, launcher, deployed = [], [], None, cluster.name
    for name, result in sorted(outcome.results["flodl.cluster.status"].items()):
        if refusal := outcome.refusals.get(name):
            fault = refusal.findings[0].to_json()
            hosts.append({"host": name, "state": "unknown", "running": None, "staged": None, "fault": fault})
        elif standing := dict(result.get("standing", {})):
            deployed = result.get("cluster", deployed)
            launcher = standing.pop("launcher") or launcher
            pending += [{"host": name, "what": what} for what in standing.pop("pending")]
            hosts.append({"host": name, **standing})
    return {
        "format": 1,
        "cluster": deployed,
        "workload": "flodl",
        "hosts": hosts,
        "launcher": launcher,
        "pending": pending,
    }


def is_well(state: Mapping[str, Any]) -> bool:
    return all(host["state"] in _WELL and not host["fault"] for host in state["hosts"])


def print_agents(state: Mapping[str, Any]) -> None:
    if launcher := state["launcher"]:
        phase = "".join(filter(str.isprintable, str(launcher["phase"])))
        print(f"{state['cluster']}: the launcher's run is {phase}, with {len(launcher['members'])} host(s)")
    else:
        print(f"{state['cluster']}: no launcher answers")
    keys = ("host", "state", "running", "staged")
    print_table([list(keys), *([host[key] or "-" for key in keys] for host in state["hosts"])])
    for host in state["hosts"]:
        if host["fault"]:
            print(f"{host['host']}: {Finding.from_json(host['fault'])}")
