"""Whether the hosts' access to their far ends still stands: one login to each far end, for all hosts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..config import Cluster
from .far_end import login_arguments, over_ssh, script, trusted_here

HOSTS_AT_ONCE = 32  # their lines must fit one argument of sh


def doubted_hosts(cluster: Cluster, ends: Mapping[str, Sequence[Mapping[str, Any]]]) -> set[str]:
    """`ends` are those of the module `access`, by host. A doubted host tries its access for itself."""
    sharing: dict[tuple[Any, ...], list[tuple[str, Mapping[str, Any]]]] = defaultdict(list)
    for name, theirs in ends.items():
        for end in theirs:
            sharing[end["host"], end["user"], end["port"], end["via"], end["folder"]].append((name, end))
    groups = [
        dict(users[start : start + HOSTS_AT_ONCE])
        for users in sharing.values()
        for start in range(0, len(users), HOSTS_AT_ONCE)
    ]
    return {name for group in groups for name in _doubted(cluster, group)}


def _doubted(cluster: Cluster, ends: Mapping[str, Mapping[str, Any]]) -> list[str]:
    first = next(iter(ends.values()))
    arguments = login_arguments(cluster, first)
    if arguments is None:
        return list(ends)
    lines = {key: line for end in ends.values() for key, line in end["lines"].items()}
    reply = over_ssh(arguments, script(first["user"], lines, first["folder"], check=True))
    if reply.changed or reply.failure or reply.refused:
        return list(ends)
    host_keys = reply.host_keys | trusted_here(arguments)
    return [name for name, end in ends.items() if not (end["lines"] and host_keys <= set(end["trusted"]))]
