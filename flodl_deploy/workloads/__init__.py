"""The kinds of job that a cluster can run. Each folder here is one, and nothing else lists them.

workload.yml   its traits and its own keys: see `config.workloads.Traits`
__init__.py    `WORKLOAD`, which plans it: see `base.Workload`
view.py        `show(state)` and `is_good(state)`, for `status`
host/          optional: its own service, which only its zipapp holds: see `base.Standalone`
"""

from __future__ import annotations

import importlib

from flodl_modules.module_utils.base.progress import Say

from ..config import Cluster
from ..config.workloads import WORKLOADS
from ..supply.app import STAGE, pack
from ..supply.kernels import kernel_libraries
from ..supply.upload import Upload
from .base import Workload
from .flodl import NoWorkload

# All at once: Ansible forks for each task and host, and each fork would repeat a later import.
_PLANNERS: dict[str, Workload] = {
    name: importlib.import_module(f".{name}", __name__).WORKLOAD for name in WORKLOADS
}


def workload_of(cluster: Cluster) -> Workload:
    return _PLANNERS[cluster.workload] if cluster.workload else NoWorkload()


def app_upload(cluster: Cluster, say: Say, *, check: bool = False) -> Upload:
    """The cluster's zipapp. `check` leaves the cache as it is, and may therefore lack the kernels."""
    services = cluster.traits.services
    return pack(services, kernel_libraries(cluster, say, check=check) if STAGE in services else {})
