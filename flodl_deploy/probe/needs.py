"""What a host must have for its part in the cluster file, and which faults a deploy will mend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flodl_modules.module_utils.base.findings import ERROR, refuse
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.base.request import TIMEOUT, Request

from ..config import Cluster, Host
from ..planning.network import network_settings
from ..ssh import is_local
from ..supply.libtorch import wanted_by
from ..workloads import workload_of

PACKAGES = ("program-missing", "headers-missing")
OPTIONS = {
    **{name: {"type": "bool"} for name in ("cpu", "skip_mount", "strict", "bandwidth", "show_warnings")},
    **{name: {"type": "bool"} for name in ("skip_plan", "skip_libtorch", "deep")},
    **{name: {"type": "str"} for name in ("data_path", "libtorch_path", "docker")},
    "timeout": {"type": "float"},
}


def awaits_network(report: Report) -> bool:
    """Whether the host's calls across the private network were left out, or failed."""
    findings = report["findings"]
    failed = any(findings[position]["severity"] == ERROR for position in report["checks"].get("pairs", ()))
    return failed or any(finding["code"] == "network-not-up" for finding in findings)


def without_mendable(report: Report, host: Host, *, network: bool = False) -> Report:
    """Each role refuses what it cannot mend after all, and a second probe then judges the result."""
    checks = ["libtorch", "nccl"] if wanted_by(host) else []
    if host.join and host.join.data_source and not host.worker:
        checks += ["data", "consistency"]
    if network:  # the private network is about to be set up
        checks.append("pairs")
    excused = {position for check in checks for position in report["checks"].get(check, ())}
    findings = [
        finding
        for position, finding in enumerate(report["findings"])
        if position not in excused and finding["code"] not in PACKAGES
    ]
    return {**report, "findings": findings}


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
    skip_libtorch: bool = False
    deep: bool = False

    def __post_init__(self) -> None:
        Request.from_json(self.for_host())  # refuses a bad value before any host is asked

    def for_host(self) -> dict[str, Any]:
        names = (
            "cpu",
            "skip_mount",
            "skip_libtorch",
            "data_path",
            "libtorch_path",
            "docker",
            "strict",
            "timeout",
        )
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def require_torch(cluster: Cluster | None) -> None:
    """Refuse a deep probe where a deploy installs neither torch nor libtorch."""
    if not (cluster and (cluster.traits.trains or cluster.traits.serves)):
        cause = "--deep runs in the torch or libtorch that a deploy installs, "
        cause += "so it needs a file whose workload trains or serves."
        raise refuse("bad-request", cause, "Leave it out, or name such a file.", permanent=True)


def request_without_file(
    name: str, dialled: str | None, peers: Sequence[str], options: Options
) -> dict[str, Any]:
    address = (dialled or "localhost") if peers else None
    return {"host": name, "address": address, "peers": peers, **options.for_host()}


def request_for(
    cluster: Cluster, host: Host, options: Options, *, dialled: str | None = None
) -> dict[str, Any]:
    """`dialled` is what ssh connects to."""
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
        **workload_of(cluster).probe_request(cluster, host, dialled),
    }
    if controller := cluster.controller_on(host.name):
        use = "controller" if cluster.traits.has_controller else "launcher"
        request["ports"].append({"address": controller.bind, "port": controller.port, "use": use})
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
