"""The hosts that hold a cluster's lock and its roster."""

from __future__ import annotations

from ..config import Cluster


def anchors(cluster: Cluster) -> list[str]:
    """All hosts, the fittest first, in an order that does not depend on the file's."""
    controller = cluster.controller.host if cluster.controller else None
    ranked = sorted(cluster.hosts, key=lambda host: (host.name != controller, host.optional, host.name))
    return [host.name for host in ranked]
