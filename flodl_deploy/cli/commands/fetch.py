"""`fetch`: download all that a deploy needs, touching no host."""

from __future__ import annotations

from typing import Annotated

import typer

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.system.torch_builds import BUILDS
from flodl_modules.module_utils.system.variants import variant_named

from ...config import unsupported
from ...records import cache_folder
from ...supply.target import Target
from ...workloads import workload_of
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
    fields, names = workload_of(cluster).fetch(cluster, wanted, note)
    result = {"model": None, "libtorch": [], "platforms": platforms, **fields}
    if json_output:
        print_json({**result, "cache": str(cache_folder(cluster))})
    elif names:
        print(f"In {cache_folder(cluster)}, for {', '.join(platforms)}: {', '.join(names)}.")
    else:
        print("The file asks for nothing that must be downloaded.")


def _parse_platform(text: str) -> tuple[Target, str | None]:
    name, _, build = text.rpartition("-")
    return (
        (Target.named(name, "--platform"), build)
        if build in BUILDS or variant_named(build)
        else (Target.named(text, "--platform"), None)
    )
