"""What a deploy over a running cluster adds to its plan: the rollback, and what `--force` restarts."""

from __future__ import annotations

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.records import Surveys

from .config import Cluster
from .planning.records import Fallback, Plan


def fallback(cluster: Cluster, plan: Plan, surveys: Surveys) -> Fallback:
    """The release that each host returns to if this deploy fails, and which goes first or last."""
    goods = {name: survey["good"] for name, survey in surveys.items() if survey["good"]}
    hosts: dict[str, str | None] = {name: good["release"] for name, good in goods.items()}
    hosts |= {name: None for name in plan["hosts"] if name not in goods and not surveys[name]["installed"]}
    same = all(release == plan["hosts"].get(name, {}).get("release") for name, release in hosts.items())
    workloads = {good["workload"] for good in goods.values()}
    # Training may have a new build or script under the same release.
    if workloads != {cluster.workload} or (same and not cluster.traits.trains):
        return {"hosts": {}, "first": None, "last": None}
    controller = next((name for name, good in goods.items() if good["controls"]), None)
    if cluster.traits.serves:
        return {"hosts": hosts, "first": controller or next(iter(goods)), "last": None}
    return {"hosts": hosts, "first": None, "last": controller}


def forced(cluster: Cluster, plan: Plan, surveys: Surveys) -> list[str]:
    """The hosts that switch under --force. Any that trains may be outdated, which shows only later."""
    has_runs = cluster.traits.has_runs  # one is also under way between two formings
    training = [name for name in plan["hosts"] if name in surveys and (surveys[name]["training"] or has_runs)]
    return list(dict.fromkeys([*plan["switching"], *training]))


def require_generated(cluster: Cluster, *, given: bool) -> None:
    """Refuse `--new-token` unless the cluster has a token of our making that this run can replace."""
    if given or not cluster.traits.has_controller:
        cause = "--new-token replaces a token that flodl-deploy has made, and this cluster has none such."
        fix = "Change the token where the file or the inventory names it, and run `fdl-deploy up`."
        raise refuse("conflict", cause, fix, permanent=True)
    if cluster.until == "ready":
        cause = "With deploy.until: ready no service switches, so a new token would not apply."
        raise refuse("conflict", cause, "Remove that setting, or --new-token.", permanent=True)
