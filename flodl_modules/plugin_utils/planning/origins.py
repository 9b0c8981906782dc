"""Lets two hosts ask a git server where a ref is, for all that build from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import urlsplit

from ..config import Cluster, Host
from ..config.values import names_loopback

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


def unconfirmed(surveys: Mapping[str, Mapping[str, Any]]) -> set[str]:
    """The hosts that did not ask, unless all that got an answer name the commit that they have built."""
    origins = {name: survey["origin"] for name, survey in surveys.items() if survey.get("origin")}
    told = defaultdict(set)
    for origin in origins.values():
        if origin["asked"] and origin["commit"]:
            told[origin["from"]].add(origin["commit"])
    return {
        name for name, one in origins.items() if not one["asked"] and told[one["from"]] != {one["commit"]}
    }
