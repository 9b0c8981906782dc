"""Keeps a stage's compiled kernels in the control node's cache, and fetches the compiler when it must.

Hosts get 600 KB in the zipapp and compile nothing. On each host, Zig's wheel would take 400 MB.
"""

from __future__ import annotations

import hashlib
import tempfile
from pathlib import Path

from flodl_modules.module_utils.base.files import remove
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.progress import Say
from flodl_runtime.stage.kernels.build import ZIG, ZIG_VERSION, build_key, libraries, needs_compiler

from ..config import Cluster
from ..records import cache_folder
from .wheelhouses import cached_files, ensure_cached
from .wheels import Unavailable, install_tool


def kernel_libraries(cluster: Cluster, say: Say, *, check: bool = False) -> dict[str, bytes]:
    """Each library by its file's name. `check` writes and downloads nothing, and then may find none."""
    folder = cache_folder(cluster) / "kernels" / build_key()

    def build(partial: Path) -> None:
        with tempfile.TemporaryDirectory(dir=partial) as scratch:
            zig = _fetch_compiler(cluster, Path(scratch), say) if needs_compiler() else None
            for name, library in libraries(zig).items():
                (partial / name).write_bytes(library)

    cached = cached_files(folder)
    found = {file.name: file.read(0, file.size) for file in cached}
    if cached and all(hashlib.sha256(found[file.name]).hexdigest() == file.sha256 for file in cached):
        return found
    if check:
        return {} if needs_compiler() else libraries()
    if cached:
        remove(folder)
    return {file.name: file.read(0, file.size) for file in ensure_cached(folder, build)}


def _fetch_compiler(cluster: Cluster, folder: Path, say: Say) -> Path:
    """From deploy.wheels if that has it, else from pip's indexes: it is no wheel for a host."""
    wheels, requirement = cluster.supply.wheels, f"ziglang=={ZIG_VERSION}"
    source = wheels if wheels and any(wheels.glob(f"ziglang-{ZIG_VERSION}-*.whl")) else None
    say(f"fetching {requirement} to compile the CPU kernels, once")
    try:
        install_tool(folder, requirement, source, cluster.stall_timeout, say)
    except Unavailable as refusal:
        cause = f"{refusal.findings[0].cause} It compiles the CPU kernels."
        fix = (
            f"Run `fdl-deploy fetch` while online, or add {requirement} to deploy.wheels, or pip install it."
        )
        raise refuse("no-wheel", cause, fix, log=refusal.log) from None
    return folder / ZIG
