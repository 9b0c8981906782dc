"""`fetch`: download all that a deploy needs, touching no host."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.findings import Refusal, gb, refuse
from flodl_modules.module_utils.system.gpus.devices import DEVICE_VENDORS
from flodl_modules.module_utils.system.torch_builds import BUILDS
from flodl_modules.module_utils.system.variants import variant_named

from ...config import Cluster, unsupported
from ...planning.cohort import AGENT
from ...records import cache_folder
from ...supply.kernels import kernel_libraries
from ...supply.kits import Kits
from ...supply.libtorch import fetch_libtorch
from ...supply.models.source import Source
from ...supply.requirements import Needs
from ...supply.script import ScriptNeeds
from ...supply.target import Target
from ..common import EnvOption, FileOption, JsonOption, load, note, print_json

PlatformOption = Annotated[
    list[str] | None,
    typer.Option(
        "--platform",
        metavar="NAME",
        help="linux-x86_64, linux-aarch64 or darwin-arm64. Add an ending such as -cu126 to choose the "
        "GPU build. May be repeated. Default: this machine's.",
    ),
]


def fetch(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    platform: PlatformOption = None,
) -> None:
    """Download the model, wheels and Python, or libtorch, so that `up` needs no internet."""
    cluster = load(file, env)
    if findings := unsupported(cluster):
        raise Refusal(findings, permanent=True)
    wanted = [_parse_platform(name) for name in platform or [Target.here().platform]]
    wanted = [
        (target, one)
        for target, build in wanted
        for one in ([build] if build else cluster.image_variants or [None])
    ]
    platforms = list(dict.fromkeys(target.platform for target, _ in wanted))
    result: dict[str, Any] = {"model": None, "libtorch": [], "platforms": platforms}
    if cluster.pipeline:
        result["model"] = _fetch_pipeline(cluster, wanted)
    elif cluster.workload == "torch":
        result["environments"] = _fetch_torch(cluster, wanted)
    else:
        variants = [build for _, build in wanted if build]
        result["libtorch"] = [
            archive.name for archive in fetch_libtorch(cluster, platforms, note, auto=variants)
        ]
    names = [result["model"]["name"], "the runtime"] if result["model"] else result["libtorch"]
    names = result.get("environments", names)
    if json_output:
        print_json({**result, "cache": str(cache_folder(cluster))})
    elif names:
        print(f"In {cache_folder(cluster)}, for {', '.join(platforms)}: {', '.join(names)}.")
    else:
        print("The file asks for nothing that must be downloaded.")


def _fetch_pipeline(cluster: Cluster, wanted: list[tuple[Target, str | None]]) -> dict[str, Any]:
    source = Source.open(cluster, note)
    units = list(source.model.units)
    if source.slots_for(units):
        size = sum(file.size for file in source.model.files.values())
        cause = f"{source.model.name} ({gb(size)}) does not fit in {source.cache}."
        fix = "Free some space or raise deploy.cache_gb. Or just run `up`, which streams it to the hosts."
        raise refuse("disk-full", cause, fix)
    source.download(units, note)
    source.verify(units, note)
    kernel_libraries(cluster, note)
    kits = Kits(cluster, note)
    for target, build in wanted:
        for needs in _needs(cluster, build):
            kits.for_host(target, needs)
        kits.python(target)  # with it these wheels serve any host, whatever Python it has
    return {"name": source.model.name, "commit": source.model.commit}


def _fetch_torch(cluster: Cluster, wanted: list[tuple[Target, str | None]]) -> list[str]:
    """A script's requirements.txt is on its hosts, so only deploy.requirements is known here."""
    kits, names = Kits(cluster, note), []
    named = cluster.join and cluster.join.libtorch
    for target, chosen in wanted:
        build = next(name for name in (chosen, named, "cpu") if name in BUILDS)
        for needs in (AGENT, ScriptNeeds.of(build, cluster.requirements, target)):
            kits.for_host(target, needs)
            names.append(needs.name)
        kits.python(target)
    return list(dict.fromkeys(names))


def _parse_platform(text: str) -> tuple[Target, str | None]:
    name, _, build = text.rpartition("-")
    return (
        (Target.named(name, "--platform"), build)
        if build in BUILDS or variant_named(build)
        else (Target.named(text, "--platform"), None)
    )


def _needs(cluster: Cluster, chosen: str | None) -> set[Needs]:
    """Without a probe we do not know the GPUs, so each vendor gets its best build unless one is chosen."""
    needs = {Needs(chosen)} if chosen in cluster.image_variants else set()
    for host in cluster.hosts:
        devices = [node.devices[0] for node in cluster.nodes_on(host.name) if node.role != "draining"]
        vendor = next(filter(None, map(DEVICE_VENDORS.get, devices)), None)
        if not vendor and chosen in BUILDS and any(node.any_device for node in cluster.nodes_on(host.name)):
            vendor = BUILDS[chosen].vendor
        fitting = [name for name, build in BUILDS.items() if build.vendor == vendor]
        needs.add(Needs((chosen if chosen in fitting else fitting[0]) if devices else None))
    return needs
