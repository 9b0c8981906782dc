"""/state.json of a torch cluster: floDl's fields first, then ours. See schemas/state.schema.json."""

from __future__ import annotations

from typing import Any

from ..pending import pending_here
from .conductor import Conductor

UNHEARD = "its upgrade; it trains on with an agent that cannot dial this controller, until its ranks end"


def describe(conductor: Conductor) -> dict[str, Any]:
    config, run, phase = conductor.config, conductor.run, conductor.phase
    is_open = phase in ("waiting", "staging")
    members, offered = [], 0
    lost = {seat.host for seat in run.seats if seat.fate == "lost"}
    for member in conductor.members:
        hello, seated = member.hello, run.phase != "open"
        ranks = run.ranks_of(hello.host) if seated else list(range(offered, offered + hello.ranks))
        offered += hello.ranks
        training = member.report is not None and member.report.stage == "running"
        members.append(
            {
                "host": hello.host,
                "ranks": [] if seated and hello.host in lost else ranks,
                "local_devices": hello.devices,
                "gpus": hello.gpus,
                "libtorch": hello.build,
                "joined_at_secs": int(member.joined_at - conductor.started_at),
                "addr": member.ip,
                "release": hello.release,
                "signature": hello.signature,
                "state": "training" if training else "done" if ranks and phase == "done" else "waiting",
            }
        )
    present = {member.host: member.hello.ranks for member in conductor.members}
    error = conductor.expired or run.error
    unheard = [host for host in conductor.held() if run.terms.upgraded and host not in present]
    theirs = [{"host": host, "what": UNHEARD} for host in unheard]
    theirs += [{"host": one.host, "what": what} for one in conductor.members for what in one.pending]
    return {
        "phase": phase,
        **conductor.window.describe(present, is_open=is_open),
        "members": members,
        "format": 1,
        "cluster": config.cluster,
        "workload": "torch",
        "release": config.release,
        "epoch": run.epoch,
        "run": run.number,
        "age_secs": round(conductor.clock() - conductor.started_at, 3),
        "cohort": [
            {"host": seat.host, "ranks": run.ranks_of(seat.host), "fate": seat.fate} for seat in run.seats
        ],
        "absent": [host for host in config.rules.roster if host not in present],
        "unheard": unheard,
        "failures": run.failures,
        "max_tries": config.max_tries,
        "error": error.to_json() if error else None,
        "traceback": run.traceback or None,
        "pending": theirs + [one for one in pending_here(config) if one not in theirs],
        "refusals": list(conductor.members.refusals),
    }
