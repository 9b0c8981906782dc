"""/state.json: floDl's fields first, then ours. See schemas/state.schema.json."""

from __future__ import annotations

from typing import Any

from .cluster import Cluster
from .config import Planned
from .member import Member
from .scheduler import Scheduler


def describe(cluster: Cluster, scheduler: Scheduler) -> dict[str, Any]:
    config = cluster.config
    pairs = [(planned, cluster.members.get(planned.addr)) for planned in config.stages]
    members = [
        {
            "host": planned.host,
            "ranks": [rank],
            "local_devices": list(range(len(member.gpus))),
            "gpus": member.gpus,
            "libtorch": member.hello.device,
            "joined_at_secs": int(member.joined_at - cluster.started_at),
            "addr": planned.addr,
            "layers": planned.span,
            "release": member.hello.release,
        }
        for rank, (planned, member) in enumerate(pairs)
        if member and member.joined_at is not None
    ]
    return {
        "phase": "training" if cluster.serving else "waiting" if cluster.missing() else "forming",
        "joined_ranks": len(members),
        "joined_hosts": len({member["host"] for member in members}),
        "min_rank_start": len(pairs),
        "target_ranks": len(pairs),
        "window_remaining_secs": None,
        "cap_remaining_secs": None,
        "start_mode": "auto",
        "start_armed": False,
        "members": members,
        "format": 1,
        "cluster": config.cluster,
        "workload": "pipeline",
        "release": config.release,
        "epoch": cluster.epoch_number,
        "model": {"name": config.model_name, "commit": config.commit},
        "context": config.context,
        "serving": cluster.serving,
        "error": cluster.error.to_json() if cluster.error and not cluster.serving else None,
        "requests": {"running": scheduler.running, "waiting": scheduler.waiting, "steps": cluster.steps},
        "stages": [_stage(planned, member) for planned, member in pairs],
        "refusals": list(cluster.refusals),
    }


def _stage(planned: Planned, member: Member | None) -> dict[str, str]:
    actual = member.hello if member else planned
    return {
        "addr": planned.addr,
        "host": planned.host,
        "layers": planned.span,
        "precision": actual.precision,
        "device": actual.device,
        "state": "absent" if member is None else "joined" if member.loaded else "loading",
    }
