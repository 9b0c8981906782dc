"""What `status` prints of floDl's workload."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.agent.launcher import member_gone
from flodl_modules.module_utils.base.runs import CLEAN, RUNNING

from ...cli.common import harmless
from ...cli.views import print_hosts, print_runs

_WELL = ("joined", "dialing", "preparing", "starting")


def is_good(state: Mapping[str, Any]) -> bool:
    newest = {run["host"]: run["outcome"] for run in state["runs"]}
    ready = all(host["state"] in _WELL and not host["fault"] for host in state["hosts"])
    return ready and not state["gone"] and set(newest.values()) <= {CLEAN, RUNNING}


def show(state: Mapping[str, Any]) -> None:
    if launcher := state["launcher"]:
        phase = harmless(str(launcher["phase"]))
        print(f"{state['cluster']}: the launcher's run is {phase}, with {len(launcher['members'])} host(s)")
        if phase == "staging" and not state["gone"]:
            print("It has its quorum. `fdl-deploy start` closes the window.")
    else:
        print(f"{state['cluster']}: no host reaches a launcher")
    print_hosts(state)
    explained = {host["member"] for host in state["hosts"] if host["state"] == "refused"}
    for member in state["gone"]:
        if member not in explained:
            print(member_gone(member))
    print_runs(state["runs"])
