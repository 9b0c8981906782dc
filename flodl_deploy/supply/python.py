"""A standalone Python for hosts whose own will not do, made from conda-forge's packages."""

from __future__ import annotations

import asyncio
import tarfile
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.files import free_bytes, remove
from flodl_modules.module_utils.base.findings import refuse

from .target import CONDA_SUBDIRS, GLIBC, STANDALONE, Target

ARCHIVE = "python.tar.gz"
UNUSED = ("conda-meta", "include", "man", "share")


def pack_python(folder: Path, target: Target, channel: str, stall: float) -> None:
    """Leave ARCHIVE in `folder`. It runs wherever it is unpacked."""
    work = folder / "work"
    try:
        asyncio.run(_watched(_install(work, target, channel), folder, stall))
    except Exception as error:  # rattler has no common base for its errors
        cause = f"Cannot get Python {STANDALONE} for {target.platform} from {channel}: {error}"
        fix = "Run `fdl-deploy fetch` while online, or set deploy.conda_channel to a mirror."
        raise refuse("no-standalone-python", cause, fix) from None
    with tarfile.open(folder / ARCHIVE, "w:gz", compresslevel=3) as archive:
        for entry in sorted((work / "prefix").iterdir()):
            if entry.name not in UNUSED:
                archive.add(entry, entry.name, filter=_anonymous)
    remove(work)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


async def _watched(work: Any, folder: Path, stall: float) -> None:
    task, free = asyncio.ensure_future(work), None
    while not task.done():
        if free == (free := free_bytes(folder)):
            raise TimeoutError(f"no progress for {stall:.0f} s")
        await asyncio.wait([task], timeout=stall)
    task.result()


async def _install(work: Path, target: Target, channel: str) -> None:
    import rattler

    system = (
        {"__osx": "14.0"} if target.os == "darwin" else {"__linux": "4.18", "__glibc": "{}.{}".format(*GLIBC)}
    )
    subdir = rattler.Subdir(CONDA_SUBDIRS[target.platform])
    records = await rattler.solve(
        [channel],
        [f"python {STANDALONE}.* *cpython"],
        gateway=rattler.Gateway(cache_dir=work / "index"),
        platforms=[subdir, rattler.Subdir("noarch")],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in {"__unix": "0", **system}.items()
        ],
    )
    await rattler.install(
        records,
        target_prefix=work / "prefix",
        cache_dir=work / "packages",
        platform=subdir,
        execute_link_scripts=False,
        show_progress=False,
    )
