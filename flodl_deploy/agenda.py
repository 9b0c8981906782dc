"""Which hosts have something to prepare, and which of them a run cannot go on without."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import urlsplit

from flodl_modules.module_utils.base.records import Survey, Surveys

from .config import Cluster, Host
from .config.values import names_loopback
from .planning.records import Plan
from .workloads import workload_of

ASKERS = 2  # so that one may be dead, or new


def _shared_origin(host: Host) -> str | None:
    """A URL that names the same repository on every host."""
    url = host.join.source.from_ if host.join and host.join.source and not host.worker else None
    if not (url and url.startswith(("git+ssh://", "git+https://"))):
        return None
    try:
        server = urlsplit(url).hostname
    except ValueError:
        return None
    return url if server and not names_loopback(server) else None


def asks_origin(cluster: Cluster, name: str, playing: Collection[str]) -> bool:
    own = cluster.host(name)
    url = own and _shared_origin(own)
    sharing = [host.name for host in cluster.hosts if host.name in playing and _shared_origin(host) == url]
    return not url or name not in sharing[ASKERS:]


def origin_seen(answer: Mapping[str, Any], *, asked: bool) -> dict[str, Any]:
    """From the module `source` in check mode: the ref's commit, or unless `asked` that of the build."""
    state = answer.get("after") or {}
    return {"from": state.get("from"), "commit": state.get("commit"), "asked": asked}


def unconfirmed(surveys: Surveys) -> set[str]:
    """The hosts that did not ask, unless all that got an answer name the commit that they have built."""
    origins = {name: survey["origin"] for name, survey in surveys.items() if survey.get("origin")}
    told = defaultdict(set)
    for origin in origins.values():
        if origin["asked"] and origin["commit"]:
            told[origin["from"]].add(origin["commit"])
    return {
        name for name, one in origins.items() if not one["asked"] and told[one["from"]] != {one["commit"]}
    }


def agenda(
    cluster: Cluster,
    plan: Plan,
    surveys: Surveys,
    doubted: Collection[str],
) -> dict[str, Any]:
    """`doubted` are the hosts whose access to a far end the control node could not confirm.

    `preparing` gives each host that has work the parts that it runs. One that differs in any part runs all,
    as each builds on those before it. `standing` spares hosts the last wait, if no service changes meanwhile.
    """
    workload = workload_of(cluster)
    dead = [name for name, survey in surveys.items() if "dead" in survey]
    alive = [name for name, survey in surveys.items() if not survey.keys() & {"dead", "left_out"}]
    settled = {name for name in alive if surveys[name].get("settled")} - unconfirmed(surveys)
    unsettled = [name for name in alive if workload.parts and name not in settled]
    working = [name for name, work in plan["hosts"].items() if work["prepare"]]
    working += plan.get("checking", ())
    preparing: dict[str, list[str]] = {
        **{name: [] for name in (*dead, *working)},
        **{name: ["access"] for name in doubted},
        **{name: list(workload.parts) for name in unsettled},
    }
    untidy = any(_is_untidy(cluster, surveys[name]) for name in alive)
    calm = not (unsettled or working or plan["switching"] or untidy)
    seen = [name for name in alive if calm and surveys[name].get("standing") and name != plan["witness"]]
    return {
        "preparing": preparing,
        "standing": {name: surveys[name]["standing"] for name in seen if name in plan["hosts"]},
        "probes_again": bool(unsettled),
        "dead": dead,
        "needed": alive + [name for name in dead if workload.waits_for(cluster, name)],
    }


def _is_untidy(cluster: Cluster, survey: Survey) -> bool:
    return bool(survey["untidy"] or (survey["network"] and not cluster.network))
