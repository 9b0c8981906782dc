"""Which hosts a bake turns into images. Sealing is final, so where that is in doubt it is refused."""

from __future__ import annotations

from collections.abc import Sequence

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.looks import listed

from ..config import Cluster


def builders(cluster: Cluster, inventory: Sequence[str], *, limited: bool) -> list[str]:
    """The file's dial-in hosts, else the inventory's other hosts, else the file's workers and nodes."""
    if limited:
        return list(inventory)
    controller = cluster.controller.host if cluster.controller else None
    ours = [host for host in cluster.hosts if host.name in inventory and host.name != controller]
    spare = [host.name for host in ours if not host.worker and not cluster.nodes_on(host.name)]
    others = [name for name in inventory if not cluster.host(name) and name != controller]
    if spare and others:
        cause = f"The file names {listed(spare)}, and the inventory also has {listed(others)}."
        raise refuse("which-builder", cause, "Say which to bake with --limit.", permanent=True)
    if not (found := spare or others or [host.name for host in ours]):
        fix = "Name the builder under deploy.hosts, or in an inventory: -i builder,"
        raise refuse("no-hosts", "There is no host to bake.", fix, permanent=True)
    return found


def check_sealable(cluster: Cluster, playing: Sequence[str], *, limited: bool) -> None:
    """An inventory may list a whole site."""
    unnamed = [name for name in playing if not cluster.host(name)]
    if len(unnamed) > 1 and not limited:
        cause = f"This would seal every host of the inventory: {listed(unnamed)}."
        raise refuse("which-builder", cause, "Say which to seal with --limit.", permanent=True)
