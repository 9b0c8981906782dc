"""Decides which hosts have something to prepare, and which of them a run cannot go on without."""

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

ASKERS = 2  # the hosts that ask a shared git server for its commit; two, as one may be dead or new


def agenda(
    cluster: Cluster,
    plan: Plan,
    surveys: Surveys,
    doubted: Collection[str],
) -> dict[str, Any]:
    """What the rest of a deploy does. `doubted` are the hosts whose SSH access could not be confirmed.

    `preparing` gives each host that has work the roles that it runs. One that differs in any runs all, as
    each builds on those before it. If nothing changes anywhere, `standing` has the state that each host's
    survey saw, and those hosts skip the last wait.
    """
    workload, parts = workload_of(cluster), cluster.traits.parts
    dead = [name for name, survey in surveys.items() if "dead" in survey]
    alive = [name for name, survey in surveys.items() if not survey.keys() & {"dead", "left_out"}]
    settled = {name for name in alive if surveys[name].get("settled")} - unconfirmed(surveys)
    unsettled = [name for name in alive if parts and name not in settled]
    working = [name for name, work in plan["hosts"].items() if work["prepare"]]
    working += plan.get("checking", ())
    preparing: dict[str, list[str]] = {
        **{name: [] for name in (*dead, *working)},
        **{name: ["access"] for name in doubted},
        **{name: list(parts) for name in unsettled},
    }
    untidy = any(_is_untidy(cluster, surveys[name]) for name in alive)
    unchanged = not (unsettled or working or plan["switching"] or untidy)
    seen = [name for name in alive if unchanged and surveys[name].get("standing") and name != plan["witness"]]
    return {
        "preparing": preparing,
        "standing": {name: surveys[name]["standing"] for name in seen if name in plan["hosts"]},
        "probes_again": bool(unsettled),
        "dead": dead,
        "needed": alive + [name for name in dead if workload.waits_for(cluster, name)],
    }


def _is_untidy(cluster: Cluster, survey: Survey) -> bool:
    return bool(survey["untidy"] or (survey["network"] and not cluster.network))


def asks_origin(cluster: Cluster, name: str, playing: Collection[str]) -> bool:
    """Whether this host asks its git server for the ref's commit. Of those that share one, only a few do."""
    own = cluster.host(name)
    url = own and _shared_origin(own)
    sharing = [host.name for host in cluster.hosts if host.name in playing and _shared_origin(host) == url]
    return not url or name not in sharing[ASKERS:]


def _shared_origin(host: Host) -> str | None:
    """The host's git URL, if that names the same repository from every host."""
    url = host.join.source.from_ if host.join and host.join.source and not host.worker else None
    if not (url and url.startswith(("git+ssh://", "git+https://"))):
        return None
    try:
        server = urlsplit(url).hostname
    except ValueError:
        return None
    return url if server and not names_loopback(server) else None


def origin_seen(answer: Mapping[str, Any], *, asked: bool) -> dict[str, Any]:
    """From the module `source` in check mode: the ref's commit if the host `asked`, else its build's."""
    state = answer.get("after") or {}
    return {"from": state.get("from"), "commit": state.get("commit"), "asked": asked}


def unconfirmed(surveys: Surveys) -> set[str]:
    """The hosts that did not ask the server, and whose build is not of the commit that the others got."""
    origins = {name: survey["origin"] for name, survey in surveys.items() if survey.get("origin")}
    told = defaultdict(set)
    for origin in origins.values():
        if origin["asked"] and origin["commit"]:
            told[origin["from"]].add(origin["commit"])
    return {
        name for name, one in origins.items() if not one["asked"] and told[one["from"]] != {one["commit"]}
    }
