"""The plan of floDl's workload: an agent on each host that dials in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict

from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.records import Manifest, Surveys
from flodl_modules.module_utils.base.remote import parse_endpoint
from flodl_modules.module_utils.install.release import JOIN

from ..config import Cluster, Host, Join, Ssh, Worker
from ..supply.app import app_digest
from ..supply.libtorch import origin_of
from .records import Plan
from .work import Work, schedule


def recipe_for(cluster: Cluster, host: Host) -> Recipe:
    """The host's recipe. What it leaves open is filled in from the host's entry in cluster.workers."""
    join, worker = host.join or Join(), host.worker or Worker()
    (address, port), ssh = parse_endpoint(join.controller), join.ssh
    if worker.tunnel and ssh is None:
        address, ssh = "127.0.0.1", Ssh(address)
    in_tree = host.worker is not None and join.libtorch is None
    return Recipe(
        host=join.host or host.name,
        controller_host=address,
        controller_port=port or 0,
        ssh={**asdict(ssh), "identity_file": ssh.identity_file and str(ssh.identity_file)} if ssh else None,
        bin=join.bin,
        source=asdict(join.source) if join.source else None,
        args=join.args,
        libtorch=worker.arch if in_tree else join.libtorch,
        libtorch_root=worker.path if in_tree else None,
        libtorch_origin=origin_of(cluster).to_json(),
        devices=join.devices if "devices" in join.given else worker.local_devices,
        data_path=join.data_path or worker.data_path,
        data_source=join.data_source,
        gpu_ram_share=join.gpu_ram_share,
        sig_probe=join.sig_probe,
        persist=join.persist,
        stall_timeout=cluster.stall_timeout,
    )


def environment_for(host: Host) -> dict[str, str]:
    interface = host.worker.nccl_socket_ifname.strip() if host.worker else ""
    return {**({"NCCL_SOCKET_IFNAME": interface} if interface else {}), **host.env}


def training_faults(cluster: Cluster, hosts: Iterable[Host]) -> Iterator[Finding]:
    """The recipes among these hosts' that leave an agent nothing to run."""
    for host in hosts if cluster.until != "ready" else ():
        if host.join and not (host.worker or host.join.bin or host.join.source):
            cause = f"The recipe of {host.name} has neither bin nor source."
            yield Finding("nothing-to-run", cause, "Add one, or set deploy.until: ready.").on(host.name)


def plan_training(cluster: Cluster, surveys: Surveys, token: str | None) -> Plan:
    """`token` is a fingerprint. floDl's launcher starts its listed workers itself, so they get no agent."""
    if faults := list(training_faults(cluster, (host for host in cluster.hosts if host.name in surveys))):
        raise Refusal(faults, permanent=True)
    works = {}
    findings: list[Finding] = []
    for host in cluster.hosts:
        if host.name not in surveys or host.worker or not host.join:
            continue
        if host.join.bin or host.join.source:
            survey = surveys[host.name]
            works[host.name] = Work(host.name, join_manifest(cluster, host, survey["python"], token), survey)
            findings += (finding.on(host.name) for finding in works[host.name].obstacles())
    if findings:
        raise Refusal(findings)
    return schedule(works, surveys)


def join_manifest(cluster: Cluster, host: Host, python: str, token: str | None) -> Manifest:
    # A service always dials again, as floDl's own unit does. It installs no libtorch, so needs no mirror.
    recipe = {**asdict(recipe_for(cluster, host)), "persist": True, "libtorch_origin": {}}
    module = "flodl_modules.module_utils.agent.join"
    return {
        "format": FORMAT,
        "cluster": cluster.name,
        "host": host.name,
        "app": app_digest("flodl"),
        "token": token,
        "python": python,
        "environment": None,
        "model_files": {},
        "nodes": {},
        "services": {JOIN: {"module": module, "env": environment_for(host), "settings": {"recipe": recipe}}},
    }
