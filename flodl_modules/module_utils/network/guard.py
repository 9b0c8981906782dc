"""Keeps callers on a public address from whatever a training job listens on, by the job's cgroup.

A launcher of the user's listens on every address, and on ports that nobody knows beforehand.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from ..base.address import PRIVATE_NETWORKS
from .settings import STATUS, Names, read_record

CGROUPS = Path("/sys/fs/cgroup")
FIRST_NAMESPACE = 0xEFFFFFFB


def job_cgroups(cluster: str) -> dict[str, int]:
    """Each one's id, by its path. None in a container before Linux 6.12, where no rule would match."""
    found = {}
    with contextlib.suppress(OSError):
        kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        if kernel >= (6, 12) or os.stat("/proc/self/ns/cgroup").st_ino == FIRST_NAMESPACE:
            for unit in os.scandir(CGROUPS / "system.slice"):
                if re.fullmatch(rf"flodl-{re.escape(cluster)}-[\w.]+-join\.service", unit.name):
                    found[f"system.slice/{unit.name}"] = unit.stat().st_ino
    return found


def guard_rules(cgroup: str) -> list[str]:
    """For the input chain. Connections that the job makes itself are left alone.

    The caller's address counts too, as a cloud forwards a host's public address to its private one.
    """
    calls = f'tcp flags & (syn | ack) == syn socket cgroupv2 level 2 "{cgroup}"'
    private = {
        kind: ", ".join(str(network) for network in PRIVATE_NETWORKS if network.version == version)
        for kind, version in (("ip", 4), ("ip6", 6))
    }
    return [
        f'iifname != "lo" {kind} {end} != {{ {nets} }} {calls} drop'
        for kind, nets in private.items()
        for end in ("daddr", "saddr")
    ]


def is_guarded(cluster: str) -> bool:
    """Whether the network's service has those rules in place for this very process."""
    with contextlib.suppress(OSError):
        if own := re.search(r"^0::/(.+)", Path("/proc/self/cgroup").read_text(), re.M):
            guarded = read_record(Names(cluster).status, STATUS).get("guarded", ())
            return (CGROUPS / own[1]).stat().st_ino in guarded
    return False


def guard_fault(cluster: str) -> str | None:
    """What nft said, while the network's service cannot put those rules in place."""
    return read_record(Names(cluster).status, STATUS).get("guard_fault")
