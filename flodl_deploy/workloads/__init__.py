"""The kinds of job that a cluster can run. Each has a file here, and `base.Workload` says what it answers."""

from __future__ import annotations

from ..config import Cluster
from .base import Workload
from .flodl import Flodl, NoWorkload
from .pipeline import Pipeline
from .torch import Torch

WORKLOADS: dict[str | None, Workload] = {
    "flodl": Flodl(),
    "torch": Torch(),
    "pipeline": Pipeline(),
    None: NoWorkload(),
}


def workload_of(cluster: Cluster) -> Workload:
    return WORKLOADS[cluster.workload]
