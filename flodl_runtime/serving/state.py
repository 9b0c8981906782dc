"""/state.json: floDl's fields first, then ours. See schemas/state.schema.json."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flodl_modules.module_utils.model.memory import CACHE_BLOCK

from ..control.server import common_state
from ..protocol import Range
from .cluster.assignment import Chain, span
from .cluster.cluster import Cluster
from .cluster.member import StageMember, StepTimes
from .cluster.membership import EVENTS_KEPT
from .pipelines import Pipelines
from .scheduling.scheduler import Scheduler

_OF_EACH = (
    *("model", "context", "serving", "epoch", "error", "as_planned", "failovers"),
    *("requests", "cache", "drafts", "draft_model", "stages"),
)


def describe(pipelines: Pipelines) -> dict[str, Any]:
    """The state. Its `pipelines` has each one's fields; the rest are summed over all, or are the first's."""
    states: list[dict[str, Any]] = []
    each: list[dict[str, Any]] = []
    for one in pipelines.all:
        states.append(_describe(one.cluster, one.scheduler, sum(state["min_rank_start"] for state in states)))
        names = list(one.config.served_as)
        copy = 1 + sum(names[0] in other["names"] for other in each)
        own = {key: states[-1][key] for key in _OF_EACH}
        task = "embed" if one.codec.embedding else "generate"
        each.append({"names": names, "copy": copy, "task": task, **own, "unfinished": one.load})
        if len(pipelines.all) > 1:
            label = f"{names[0]} (copy {copy})" if copy > 1 else names[0]
            states[-1]["events"] = [{**it, "text": f"{label}: {it['text']}"} for it in states[-1]["events"]]
    served = {name for one in each if one["serving"] for name in one["names"]}
    return {
        **states[0],
        **(_together(states) if len(states) > 1 else {}),
        "serving": all(served.issuperset(one["names"]) for one in each),
        "pipelines": each,
        "refused_plan": pipelines.refused_plan,
    }


def _together(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    counts = ("joined_ranks", "min_rank_start", "target_ranks", "epoch", "failovers")
    lists = {
        key: [entry for state in states for entry in state[key]]
        for key in ("members", "stages", "gpu_faults", "events")
    }
    sums = {
        key: {name: sum(state[key][name] for state in states) for name in states[0][key]}
        for key in ("requests", "cache", "drafts")
    }
    sums["cache"]["block_tokens"] = CACHE_BLOCK
    return {
        **{key: sum(state[key] for state in states) for key in counts},
        **lists,
        **sums,
        "phase": next((state["phase"] for state in states if not state["serving"]), "training"),
        "error": next((state["error"] for state in states if state["error"]), None),
        "joined_hosts": len({member["host"] for member in lists["members"]}),
        "as_planned": all(state["as_planned"] for state in states),
        "events": sorted(lists["events"], key=lambda event: event["at"])[-EVENTS_KEPT:],
    }


def _describe(cluster: Cluster, scheduler: Scheduler, first_rank: int) -> dict[str, Any]:
    config, chain = cluster.config, cluster.chain
    ranks = {part.addr: rank for rank, part in enumerate(chain, first_rank)}
    addrs = [*ranks, *(stage.addr for stage in config.stages), *(cluster.members if config.discovers else ())]
    stages = [_stage(cluster, chain, addr) for addr in dict.fromkeys(addrs)]
    members = [
        _member(cluster, cluster.members[stage["addr"]], stage, ranks.get(stage["addr"]))
        for stage in stages
        if stage["state"] == "joined" and stage["layers"]
    ]
    waiting = not chain or cluster.missing()
    error = None if cluster.serving else cluster.error
    return {
        "phase": "training" if cluster.serving else "waiting" if waiting else "forming",
        "joined_ranks": sum(len(member["ranks"]) for member in members),
        "joined_hosts": len({member["host"] for member in members}),
        "min_rank_start": len(chain),
        "target_ranks": len(chain),
        "window_remaining_secs": None,
        "cap_remaining_secs": None,
        "start_mode": "auto",
        "start_armed": False,
        **cluster.quorum.describe(),
        "members": members,
        **common_state(config, "pipeline", cluster.placement.epoch, error, cluster.membership.refusals),
        "model": {"name": config.model_name, "commit": config.commit, "layers": cluster.arch.layers},
        "context": config.context,
        "serving": cluster.serving,
        "as_planned": not config.chain or chain == config.chain,
        "requests": {"running": scheduler.running, "waiting": scheduler.waiting, "steps": cluster.steps},
        "cache": _cache(scheduler),
        "drafts": {"drafted": scheduler.totals.drafted, "accepted": scheduler.totals.accepted},
        "draft_model": _draft_model(cluster, scheduler),
        "stages": stages,
        "gpu_faults": cluster.membership.gpu_faults.of(addrs),
        "failovers": cluster.history.failovers,
        "events": list(cluster.history.events),
    }


def _draft_model(cluster: Cluster, scheduler: Scheduler) -> dict[str, Any] | None:
    if not cluster.config.draft:
        return None
    last, reason = cluster.live.members[-1] if cluster.live else None, None
    if not last:
        reason = "the pipeline is not serving"
    elif not last.draft:
        reason = f"the last stage, {last.addr}, {last.no_draft or 'was started without it'}"
    return {
        "name": (last and last.draft) or cluster.config.draft["name"],
        "addr": last.addr if last and last.draft else None,
        "reason": reason,
        "drafted": scheduler.totals.model_drafted,
        "accepted": scheduler.totals.model_accepted,
    }


def _cache(scheduler: Scheduler) -> dict[str, int]:
    pool = scheduler.pool
    return {
        "block_tokens": CACHE_BLOCK,
        "blocks": pool.size if pool else 0,
        "used": pool.size - pool.available if pool else 0,
        "cached": pool.cached if pool else 0,
        "preemptions": scheduler.totals.preemptions,
    }


def _member(cluster: Cluster, member: StageMember, stage: dict[str, Any], rank: int | None) -> dict[str, Any]:
    return {
        "host": stage["host"],
        "ranks": [] if rank is None else [rank],
        "local_devices": list(range(len(member.gpus))),
        "gpus": member.gpus,
        "libtorch": member.hello.device,
        "joined_at_secs": int((member.joined_at or 0) - cluster.started_at),
        "addr": member.addr,
        "layers": stage["layers"],
        "release": member.hello.release,
    }


def _stage(cluster: Cluster, chain: Chain, addr: str) -> dict[str, Any]:
    part = next((part for part in chain if part.addr == addr), None)
    member, planned = cluster.members.get(addr), cluster.config.planned(addr)
    known = member.hello if member else planned
    layers = part.layers if part else member.assigned if member else planned.layers if planned else None
    times = member.times if member else StepTimes()
    return {
        "addr": addr,
        "host": known.host if known else part.host if part else addr,
        "layers": layers and span(layers),
        "precision": known.precision.name if known else "unknown",
        "device": known.device if known else "unknown",
        "state": _state(member, layers, placed=part is not None),
        "role": "active" if part else "standby",
        "covers": None if part else next((one.addr for one in chain if one.layers == layers), None),
        "kernel": member and member.kernel,
        "memory": {
            "used": member and member.vitals.used,
            "peak": member and member.vitals.peak,
            "cap": member and member.offer and member.offer.max_ram,
        },
        "step_ms": times.step_ms and round(times.step_ms, 3),
        "hop_ms": times.hop_ms and round(times.hop_ms, 3),
        "steps": times.steps,
        "busy_seconds": round(times.busy_seconds, 3),
    }


def _state(member: StageMember | None, layers: Range | None, *, placed: bool) -> str:
    """A standby counts as joined only once it could take a place."""
    if member is None:
        return "absent"
    ready = member.loaded and member.assigned == layers and (placed or member.steady)
    return "joined" if ready or (layers is None and member.offer and not member.hello.layers) else "loading"
