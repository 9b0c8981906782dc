"""The settings that load but that this release cannot deploy, so that none is accepted and ignored."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.model import vulkan
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.system.gpus.devices import device_fault
from flodl_modules.module_utils.system.gpus.gpu import VULKAN

from .model import Cluster, Node, Pipeline

_WINDOW = "cluster.controller.join."
_Gap = tuple[str, str, str]  # the key, its value where only that is at fault, and the fix


def unsupported(cluster: Cluster) -> list[Finding]:
    """One error for each such setting. A deploy and `validate` raise them."""
    return [
        Finding(
            "not-supported",
            f"{_place(cluster, key)}: This release cannot deploy {key}{f': {value}' if value else ''}.",
            fix,
        )
        for key, value, fix in dict.fromkeys(_gaps(cluster))
    ]


def require_ssh_config(cluster: Cluster) -> None:
    """Without it ssh reaches no host, and would have each of them blamed."""
    config = cluster.ssh_config
    if config and (os.path.isdir(config) or not os.access(config, os.R_OK)):
        place = _place(cluster, "deploy.ssh_config")
        cause = f"{place}: deploy.ssh_config is {config}, and there is no file to read there."
        fix = "Correct the path, which starts at the cluster file's folder, or remove the key."
        raise refuse("file-unreadable", cause, fix, permanent=True)


def _place(cluster: Cluster, key: str) -> str:
    candidates = (key, "join", "deploy.hosts") if key.startswith("join.") else (key,)
    return next((cluster.places[k] for k in candidates if k in cluster.places), f"{cluster.path}:1")


def _gaps(cluster: Cluster) -> Iterator[_Gap]:
    if cluster.traits.has_runs:
        yield from _torch_gaps(cluster)
    if cluster.traits.has_launcher and "deploy.workload" not in cluster.places:
        yield from _script_gaps(cluster)
    if not cluster.traits.has_launcher and not any(
        host.worker and host.worker.arch for host in cluster.hosts
    ):
        for key in ("libtorch_mirror", "libtorch_wheel", "libtorch_sha256"):
            if getattr(cluster.supply, key):
                yield f"deploy.{key}", "", "Remove it: no host of this file gets libtorch."
    if cluster.supply.hosts_download and not any(map(_may_be_on_hub, cluster.pipelines)):
        yield "deploy.weights_from", "", "Remove it: no model of this file comes from the hub."
    if cluster.join and cluster.join.given.get("persist") is False:
        yield (
            "join.persist",
            "false",
            "Remove it: a service always dials again. `fdl-deploy join` tries once.",
        )
    for pipeline in cluster.pipelines:
        yield from _window_gaps(cluster, pipeline)
        yield from _pipeline_gaps(pipeline)


def _may_be_on_hub(pipeline: Pipeline) -> bool:
    """An adapter in a folder may have its base model there."""
    names = filter(None, (pipeline.model, pipeline.draft_model))
    return any(not os.path.isabs(name) or os.path.exists(f"{name}/adapter_config.json") for name in names)


def _script_gaps(cluster: Cluster) -> Iterator[_Gap]:
    """A recipe alone means floDl, whose agent would start a Python script as its binary."""
    fix = "For a PyTorch script set deploy.workload: torch. If it starts a floDl binary, set it to flodl."
    for join in filter(None, (cluster.join, *(host.join for host in cluster.hosts if not host.worker))):
        key, program = ("join.source.bin", join.source.bin) if join.source else ("join.bin", join.bin)
        if program and program.lower().endswith(".py"):
            yield key, f"{program} as a floDl binary", fix


def _window_gaps(cluster: Cluster, pipeline: Pipeline) -> Iterator[_Gap]:
    """A window decides when a pipeline with no listed nodes first forms. Discovery requires its quorum."""
    used = ["token", "discovery", *(["min_rank_start"] if pipeline.newcomer else [])]
    for key in (key for key in cluster.places if key.startswith(_WINDOW)):
        name = key.removeprefix(_WINDOW)
        if name in ("tunnel_only", "open_admission"):
            yield key, "", "Remove it: a pipeline's nodes dial the controller themselves, with its token."
        elif name not in used and pipeline.nodes:
            yield key, "", "Remove it: a pipeline forms when its listed nodes have joined."


def _torch_gaps(cluster: Cluster) -> Iterator[_Gap]:
    recipes = [join for join in (cluster.join, *(host.join for host in cluster.hosts)) if join]
    for variant in sorted({str(join.libtorch) for join in recipes} - {"None", "auto", "cpu", "cu126"}):
        yield "join.libtorch", variant, "It names torch's build here: use auto, cpu or cu126."
    for key in cluster.places:
        if key.endswith(".gpu_ram_share") or re.fullmatch(r"cluster\.workers\[\d+\]\.(arch|docker)", key):
            yield key, "", "Remove it: it means nothing to a torchrun script."


def _pipeline_gaps(pipeline: Pipeline) -> Iterator[_Gap]:
    planned = {index: node for index, node in enumerate(pipeline.nodes) if node.role != "draining"}
    devices = {device for node in planned.values() for device in node.devices}
    for index, name in enumerate(pipeline.precision_ladder):
        yield from _precision_gaps(
            f"{pipeline.key}.placement.objective.precision_ladder[{index}]", name, devices
        )
    for key, value, fix in _node_gaps(pipeline.newcomer) if pipeline.newcomer else ():
        yield f"{pipeline.key}.discover.{key}", value, fix
    for index, node in planned.items():
        for key, value, fix in _node_gaps(node):
            yield f"{pipeline.key}.{'discover' if node.discovered else f'nodes[{index}]'}.{key}", value, fix


def _node_gaps(node: Node) -> Iterator[_Gap]:
    if fault := device_fault(node.devices):
        yield "device", "+".join(node.devices), f"{fault[1][:-1]}: {fault[0]}."
    yield from _precision_gaps("precision", node.precision, node.devices)


def _precision_gaps(key: str, name: str, devices: Collection[str]) -> Iterator[_Gap]:
    try:
        if not vulkan.holds(parse_precision(name)) and VULKAN in devices:
            yield key, name, f"With a vulkan node, use one of {', '.join(vulkan.PRECISIONS)}."
    except Refusal as refusal:
        yield key, name, f"{refusal.findings[0].cause} {refusal.findings[0].fix}"
