"""floDl's workload: an agent on each host dials floDl's own launcher."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.base.findings import ERROR, Finding, Refusal
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.proof import fingerprint
from flodl_modules.module_utils.base.records import Manifest, Surveys
from flodl_modules.module_utils.base.remote import parse_endpoint
from flodl_modules.module_utils.image.record import NAME
from flodl_modules.module_utils.install.release import JOIN
from flodl_modules.module_utils.libtorch.ensure import download_named
from flodl_modules.module_utils.system.variants import VARIANTS

from ...config import Cluster, Host, Join, Ssh, Worker
from ...planning.records import Plan
from ...planning.work import Work
from ...supply.app import app_digest
from ...supply.libtorch import fetch_libtorch, origin_of, wanted_by
from ...supply.requirements import Needs
from ...supply.target import CONDA_SUBDIRS
from ..base import Bake, Check, Fetched, PlanInputs, Platforms, checked_plan


class Flodl:
    def faults(self, cluster: Cluster) -> Iterator[Finding]:
        return training_faults(cluster, cluster.hosts)

    def supply_checks(self, cluster: Cluster) -> Iterator[list[Check]]:
        for named in filter(None, dict.fromkeys(map(wanted_by, cluster.hosts or (cluster.host_defaults,)))):
            yield _archive_checks(cluster, named)

    def fetch(self, cluster: Cluster, wanted: Platforms, say: Say) -> Fetched:
        platforms = list(dict.fromkeys(target.platform for target, _ in wanted))
        variants = [build for _, build in wanted if build]
        names = [archive.name for archive in fetch_libtorch(cluster, platforms, say, auto=variants)]
        return {"libtorch": names}, names

    def probe_request(self, cluster: Cluster, host: Host, dialled: str | None) -> dict[str, Any]:
        request = trainer_request(host, dialled)
        launches = cluster.controller is not None and cluster.controller.host == host.name
        if launches and cluster.workload and not (host.worker or host.join):
            request["training"] = False
        if host.worker.tunnel if host.worker else host.join and host.join.ssh:
            request |= {"address": None, "tunnels": True}
        return request

    def plan(self, cluster: Cluster, inputs: PlanInputs) -> Plan:
        plan = plan_training(cluster, inputs.surveys, inputs.token and fingerprint(inputs.token))
        return {**plan, "until": cluster.until or "open window"}

    def waits_for(self, cluster: Cluster, dead: str) -> bool:
        return False

    def image_builds(self, cluster: Cluster) -> list[str]:
        return [one.name for one in VARIANTS]

    def image_needs(self, variant: str) -> Needs | None:
        return None

    def image_manifest(self, bake: Bake) -> Manifest:
        clone, join = clone_of(bake.builder)
        # A clone never fetches from git again, so it needs no login, nor one in a query.
        source = join.source and replace(join.source, from_=_without_login(join.source.from_))
        return join_manifest(
            bake.cluster, replace(clone, join=replace(join, source=source)), bake.python, None
        )


WORKLOAD = Flodl()


class NoWorkload(Flodl):
    """A file that names none. Its hosts are prepared as for floDl, and run nothing."""

    def faults(self, cluster: Cluster) -> Iterator[Finding]:
        if not cluster.hosts:
            cause = f"{cluster.path} names no host and no workload, so there is nothing to deploy."
            yield Finding("no-hosts", cause, "Write a starter file with `fdl-deploy init`.")

    def plan(self, cluster: Cluster, inputs: PlanInputs) -> Plan:
        return {}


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
    for host in cluster.hosts:
        if host.name not in surveys or host.worker or not host.join:
            continue
        if host.join.bin or host.join.source:
            survey = surveys[host.name]
            works[host.name] = Work(host.name, join_manifest(cluster, host, survey["python"], token), survey)
    return checked_plan(works, surveys)


def join_manifest(cluster: Cluster, host: Host, python: str, token: str | None) -> Manifest:
    # A service always dials again, as floDl's own unit does. It installs no libtorch, so needs no mirror.
    recipe = {**asdict(recipe_for(cluster, host)), "persist": True, "libtorch_origin": {}}
    module = "flodl_modules.module_utils.agent.join"
    return {
        "format": FORMAT,
        "cluster": cluster.name,
        "host": host.name,
        "app": app_digest(cluster.traits.services),
        "token": token,
        "python": python,
        "environment": None,
        "model_files": {},
        "nodes": {},
        "services": {JOIN: {"module": module, "env": environment_for(host), "settings": {"recipe": recipe}}},
    }


def trainer_request(host: Host, dialled: str | None) -> dict[str, Any]:
    """What the probe checks for a host's entry in cluster.workers, or else for its recipe."""
    address = {"address": dialled} if host.address == host.name and dialled else {}
    return address | (
        _of_worker(host.worker) if host.worker else recipe_request(host.join) if host.join else {}
    )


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


def recipe_request(join: Join) -> dict[str, Any]:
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


def _archive_checks(cluster: Cluster, named: str) -> list[Check]:
    """None where libtorch comes from a server."""
    origin, one = origin_of(cluster), download_named(named)
    return [
        partial(origin.files, variant, platform)
        for variant in (VARIANTS if named == "auto" else [one] if one else [])
        for platform in CONDA_SUBDIRS
        if not (origin.url(variant, platform) or origin.needs_pip(platform))
    ]


def clone_of(builder: Host) -> tuple[Host, Join]:
    """The builder and its recipe, with a placeholder for the name and without its key."""
    join = builder.join or Join()
    join = replace(join, host=None, ssh=join.ssh and replace(join.ssh, identity_file=None))
    return replace(builder, name=NAME, address=NAME, worker=None, join=join), join


def _without_login(url: str) -> str:
    return re.sub(r"^(git\+https://)(?:[^/]*@)?([^?#]*)[^#]*", r"\1\2", url)
