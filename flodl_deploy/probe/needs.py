"""What a host must have follows from its part in the cluster file."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flodl_modules.module_utils.base.findings import ERROR
from flodl_modules.module_utils.base.request import TIMEOUT, Request

from ..config import Cluster, Host, Join, Worker
from ..planning.cohort import host_service
from ..planning.network import network_settings
from ..ssh import is_local

OPTIONS = {
    **{name: {"type": "bool"} for name in ("cpu", "skip_mount", "strict", "bandwidth", "show_warnings")},
    "skip_plan": {"type": "bool"},
    **{name: {"type": "str"} for name in ("data_path", "libtorch_path", "docker")},
    "timeout": {"type": "float"},
}
ROUTE_KEYS = ("host", "controller_host", "controller_port", "ssh", "address", "trusted_network")


@dataclass(frozen=True)
class Options:
    """The command's flags, or the role's variables. They win over the file."""

    cpu: bool = False
    skip_mount: bool = False
    data_path: str | None = None
    libtorch_path: str | None = None
    docker: str | None = None
    strict: bool = False
    timeout: float = TIMEOUT
    bandwidth: bool = False
    show_warnings: bool = True
    skip_plan: bool = False

    def __post_init__(self) -> None:
        Request.from_json(self.for_host())  # refuses a bad value before any host is asked

    def for_host(self) -> dict[str, Any]:
        names = ("cpu", "skip_mount", "data_path", "libtorch_path", "docker", "strict", "timeout")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def request_without_file(
    name: str, dialled: str | None, peers: Sequence[str], options: Options
) -> dict[str, Any]:
    address = (dialled or "localhost") if peers else None
    return {"host": name, "address": address, "peers": peers, **options.for_host()}


def request_for(
    cluster: Cluster, host: Host, options: Options, *, dialled: str | None = None
) -> dict[str, Any]:
    """`dialled` is what ssh connects to."""
    is_controller = cluster.controller is not None and cluster.controller.host == host.name
    request: dict[str, Any] = {
        "host": host.name,
        "cluster": cluster.name,
        "home": host.home,
        "env": dict(host.env),
        "service": cluster.workload is not None and not host.worker and not is_local(host),
        "checkpoint_path": cluster.checkpoint_path,
        "address": host.address,
        "peers": [other.address for other in cluster.hosts if other.name != host.name],
        "ports": [],
    }
    if cluster.pipeline:
        request |= _of_pipeline(cluster, host)
    else:
        if host.address == host.name and dialled:
            request["address"] = dialled
        if host.worker:
            request |= _of_worker(host.worker)
        elif host.join:
            request |= _of_recipe(host.join)
        if cluster.workload == "torch" or (
            is_controller and cluster.workload and not (host.worker or host.join)
        ):
            request["training"] = False
        if cluster.workload == "torch":
            request |= _of_script(cluster, host)
        elif host.worker.tunnel if host.worker else host.join and host.join.ssh:
            request |= {"address": None, "tunnels": True}
    if cluster.controller and is_controller:
        use = "controller" if cluster.workload in ("pipeline", "torch") else "launcher"
        bind = cluster.controller.bind
        request["ports"].append({"address": bind, "port": cluster.controller.port, "use": use})
    if cluster.network:
        request |= _on_network(cluster, host, request)
    return request | options.for_host()


def _on_network(cluster: Cluster, host: Host, request: dict[str, Any]) -> dict[str, Any]:
    own = cluster.listen_address(host.address)
    return {
        "network": network_settings(cluster, host.name),
        "address": request["address"] and own,
        "interface": None,
        "recipe": None,
        "ports": [{**port, "address": own} for port in request["ports"]],
    }


def _of_pipeline(cluster: Cluster, host: Host) -> dict[str, Any]:
    nodes = [node for node in cluster.nodes_on(host.name) if node.role != "draining"]
    return {
        "training": False,
        "address": nodes[0].address if nodes else None,
        "controller": cluster.controller.address if cluster.controller and nodes else None,
        "node_devices": {node.addr: list(node.devices) for node in nodes},
        "disks": [node.ckpt_dir for node in nodes],
        "ports": [{"address": node.address, "port": node.port, "use": "node"} for node in nodes],
        "measure_copy": cluster.pipeline is not None and cluster.pipeline.needs_speeds,
        "any_device": any(node.any_device for node in nodes),
    }


def _of_script(cluster: Cluster, host: Host) -> dict[str, Any]:
    """Ranks dial each other, even from hosts that reach the controller through a tunnel."""
    if (join := host.join) is None:
        return {"address": None, "checkpoint_path": None}
    unwanted = ["c++", *([] if "build" in join.given.get("source", {}) else ["cargo"])]
    programs = [name for name in _of_recipe(join)["programs"] if name not in unwanted]
    recipe = host_service(cluster, host)["settings"]["recipe"] if cluster.controller else None
    return {
        "script": True,
        "recipe": recipe and {key: recipe[key] for key in ROUTE_KEYS},
        "programs": programs,
        "libtorch_wanted": None,
        "headers": None,
        "cpu": join.libtorch == "cpu",
    }


def _of_worker(worker: Worker) -> dict[str, Any]:
    return {
        "devices": worker.local_devices,
        "gpu_ram_share": worker.gpu_ram_share,
        "libtorch_path": posixpath.join(worker.path, "libtorch", *filter(None, [worker.arch])),
        "libtorch_wanted": "cpu" if worker.arch == "precompiled/cpu" else None,  # a choice, so only a warning
        "project_path": worker.path,
        "data_path": worker.data_path,
        "docker": worker.docker,
        "interface": worker.nccl_socket_ifname.strip() or None,
    }


def _of_recipe(join: Join) -> dict[str, Any]:
    programs = ["ssh"] * bool(join.ssh) + ["sshfs"] * bool(join.data_source)
    if join.source:
        programs += ["git" if join.source.from_.startswith("git+") else "rsync", "c++"]
        programs += ["ssh"] * join.source.from_.startswith(("rsync:", "git+ssh:"))
        programs += sorted({"cargo", "cmake", "make"} & set(re.split(r"[\s;&|()]+", join.source.build)))
    return {
        "devices": join.devices,
        "gpu_ram_share": join.gpu_ram_share,
        "libtorch_wanted": join.libtorch,
        "data_path": join.data_path,
        "data_source": join.data_source,
        "data_default": False,
        "programs": list(dict.fromkeys(programs)),
        "headers": ERROR if join.source else None,
        "binary": join.bin,
    }
