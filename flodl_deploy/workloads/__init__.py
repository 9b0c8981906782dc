"""The kinds of job that a cluster can run. Each has a file here, and `base.Workload` says what it answers."""

from __future__ import annotations

from flodl_modules.module_utils.base.progress import Say

from ..config import Cluster
from ..supply.app import STAGE, pack
from ..supply.kernels import kernel_libraries
from ..supply.upload import Upload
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


def app_upload(cluster: Cluster, say: Say, *, check: bool = False) -> Upload:
    """The cluster's zipapp. `check` leaves the cache as it is, and may therefore lack the kernels."""
    services = workload_of(cluster).services
    return pack(services, kernel_libraries(cluster, say, check=check) if STAGE in services else {})
