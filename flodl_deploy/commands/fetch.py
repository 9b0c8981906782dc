"""`fetch`: download all that a deploy needs, touching no host."""

from __future__ import annotations

from typing import Annotated

import typer

from flodl_modules.module_utils.findings import Refusal, gb, refuse
from flodl_modules.plugin_utils.config import Cluster, unsupported
from flodl_modules.plugin_utils.models.source import Source
from flodl_modules.plugin_utils.planning.machines import VENDORS
from flodl_modules.plugin_utils.supply.kits import Kits
from flodl_modules.plugin_utils.supply.requirements import BUILDS, Needs
from flodl_modules.plugin_utils.supply.target import Target

from ..common import EnvOption, FileOption, JsonOption, load, note, print_json

PlatformOption = Annotated[
    list[str] | None,
    typer.Option(
        "--platform",
        help="linux-x86_64, linux-aarch64 or darwin-arm64; add -cu126 for NVIDIA drivers before 580 or cards "
        "before Turing. May be repeated. Default: this machine's.",
    ),
]


def fetch(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    platform: PlatformOption = None,
) -> None:
    """Download the model, the wheels and a standalone Python, so that `up` needs no internet."""
    cluster = load(file, env)
    if findings := unsupported(cluster):
        raise Refusal(findings, permanent=True)
    if cluster.pipeline is None:
        raise refuse("nothing-to-fetch", f"{cluster.path} has no pipeline.", "Add one.", permanent=True)
    wanted = [_parse_platform(name) for name in platform] if platform else [(Target.here(), None)]
    source = Source.open(cluster, note)
    units = list(source.model.units)
    if source.slots_for(units):
        size = sum(file.size for file in source.model.files.values())
        cause = f"{source.model.name} ({gb(size)}) does not fit in {source.cache}."
        fix = "Free some space or raise deploy.cache_gb. Or just run `up`, which streams it to the hosts."
        raise refuse("disk-full", cause, fix)
    source.download(units, note)
    kits = Kits(cluster, note)
    for target, build in wanted:
        for needs in _needs(cluster, build):
            kits.for_host(target, needs)
        kits.python(target)  # with it these wheels serve any host, whatever Python it has
    platforms = [target.platform for target, _ in wanted]
    if json_output:
        model = {"name": source.model.name, "commit": source.model.commit}
        print_json({"model": model, "platforms": platforms, "cache": str(source.cache)})
    else:
        print(f"{source.model.name} and the runtime for {', '.join(platforms)} are in {source.cache}.")


def _parse_platform(text: str) -> tuple[Target, str | None]:
    name, _, build = text.rpartition("-")
    return (
        (Target.named(name, "--platform"), build)
        if build in BUILDS
        else (Target.named(text, "--platform"), None)
    )


def _needs(cluster: Cluster, chosen: str | None) -> set[Needs]:
    """Without a probe we do not know the GPUs, so each vendor gets its best build unless one is chosen."""
    needs = set()
    for host in cluster.hosts:
        devices = [node.devices[0] for node in cluster.nodes_on(host.name) if node.role == "active"]
        vendor = next(filter(None, map(VENDORS.get, devices)), None)
        fitting = [name for name, build in BUILDS.items() if build.vendor == vendor]
        needs.add(Needs((chosen if chosen in fitting else fitting[0]) if devices else None))
    return needs
