"""Which hosts have something to prepare, and which of them a run cannot go on without."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..config import Cluster
from .origins import unconfirmed


def parts_of(cluster: Cluster) -> list[str]:
    """What prepares a training host, in order."""
    if cluster.workload == "pipeline":
        return []
    if cluster.workload == "torch":
        return ["packages", "access", "data", "script"]
    return ["packages", "access", "libtorch", "data", "source"]


def agenda(
    cluster: Cluster,
    plan: Mapping[str, Any],
    surveys: Mapping[str, Mapping[str, Any]],
    doubted: Collection[str],
) -> dict[str, Any]:
    """`doubted` are the hosts whose access to a far end the control node could not confirm.

    `preparing` gives each host that has work the parts that it runs. One that differs in any part runs all,
    as each builds on those before it. `standing` spares hosts the last wait, if no service changes meanwhile.
    """
    dead = [name for name, survey in surveys.items() if "dead" in survey]
    alive = [name for name, survey in surveys.items() if not survey.keys() & {"dead", "left_out"}]
    settled = {name for name in alive if surveys[name].get("settled")} - unconfirmed(surveys)
    unsettled = [name for name in alive if parts_of(cluster) and name not in settled]
    working = [name for name, work in plan["hosts"].items() if work["prepare"]]
    working += plan.get("checking", ())
    preparing: dict[str, list[str]] = {
        **{name: [] for name in (*dead, *working)},
        **{name: ["access"] for name in doubted},
        **{name: parts_of(cluster) for name in unsettled},
    }
    untidy = any(_is_untidy(cluster, surveys[name]) for name in alive)
    calm = not (unsettled or working or plan["switching"] or untidy)
    seen = [name for name in alive if calm and surveys[name].get("standing") and name != plan["witness"]]
    return {
        "preparing": preparing,
        "standing": {name: surveys[name]["standing"] for name in seen if name in plan["hosts"]},
        "probes_again": bool(unsettled),
        "dead": dead,
        "needed": alive + [name for name in dead if _holds_up(cluster, name)],
    }


def _is_untidy(cluster: Cluster, survey: Mapping[str, Any]) -> bool:
    return bool(survey["untidy"] or (survey["network"] and not cluster.network))


def _holds_up(cluster: Cluster, dead: str) -> bool:
    """A host that only we cannot reach may still run a stage, or the controller, of the old release."""
    controls = cluster.controller is not None and cluster.controller.host == dead
    return cluster.workload == "pipeline" or (cluster.workload == "torch" and controls)
