"""Gathers and caches what a host builds its environment from: wheels, and a Python if its own will not do."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import tarfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.utils import parse_wheel_filename

from flodl_modules.module_utils.base.diffs import MASK
from flodl_modules.module_utils.base.files import (
    digest,
    free_bytes,
    locked,
    remove,
    sha256_file,
    size_of,
    staged,
    write_json,
)
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.layout import FORMAT, read_stored
from flodl_modules.module_utils.base.progress import Say

from ..config import Cluster
from ..records import CACHE_LOCK_WAIT, cache_folder
from . import ggml
from .direct import Direct
from .requirement_lines import VARIABLE
from .requirements import UV, Needs, Terms
from .target import CONDA_SUBDIRS, GLIBC, STANDALONE, Target
from .upload import Span, Upload
from .wheels import Unavailable, WheelDownloader, require_hashes, require_packages

ARCHIVE = "python.tar.gz"
UNUSED = ("conda-meta", "include", "man", "share")  # folders of the standalone Python
CONTENTS = "contents.json"
OWN = "-own"  # ends the name of a wheelhouse that came from deploy.wheels, or from a script's own index


@dataclass(frozen=True)
class Wheelhouse:
    wheels: list[Upload]
    python: Upload | None  # None: the host's own serves
    torch: list[str]
    own: list[str]  # requirements for those of the wheels that no index has


@dataclass(frozen=True)
class Wheelhouses:
    """The control node's cache of wheels and Pythons, filled on demand."""

    cluster: Cluster
    say: Say

    def for_host(self, target: Target, needs: Needs) -> Wheelhouse:
        """The best wheelhouse for a host with this Python. One that is here already needs no network."""
        self.require_wheels(target, needs)
        options = list(self._options(target, needs))
        kept = (option for option in options if cached_files(self._folder(needs, *option)))
        option = next(kept, None) or self._gather_first(needs, options)
        python = self.python(target, option[0].python) if option[0].python != target.python else None
        torch = needs.torch if self.cluster.supply.index else [*filter(None, [option[1]])]
        own = [(self.ggml(target), "")] if needs.vulkan and target.os == "linux" else []
        own += [(self._direct(one, option[0])[0], one.extras) for one in needs.terms.direct]
        wheels = [*cached_files(self._folder(needs, *option)), *(wheel for wheel, _ in own)]
        named = [f"./{wheel.name}{extras}" for wheel, extras in own]
        return Wheelhouse(list({wheel.name: wheel for wheel in wheels}.values()), python, torch, named)

    def _direct(self, direct: Direct, target: Target) -> tuple[Upload, Path]:
        key = digest([direct.url, direct.hashes, direct.is_wheel and str(target)])
        folder = cache_folder(self.cluster) / "direct" / key
        with _without_secrets([direct.url]):
            (wheel,) = ensure_cached(
                folder,
                lambda partial: direct.make_wheel(partial, target, self.cluster.stall_timeout, self.say),
            )
        return wheel, folder / wheel.name

    def for_variant(self, target: Target, needs: Needs) -> Wheelhouse:
        """As `for_host`, for an image, whose builds of torch `fetch` does not know unless it is told."""
        try:
            return self.for_host(target, needs)
        except Unavailable as refusal:
            if not needs.build:
                raise
            cause = f"The image's variant {needs.build} has not been fetched, and cannot be now."
            fix = (
                f"Run `fdl-deploy fetch --platform {target.platform}-{needs.build}` while online, "
                "or list only the variants that you need in deploy.image.variants."
            )
            raise refuse("no-wheel", f"{cause} {refusal.findings[0].cause}", fix) from None

    def require_wheels(self, target: Target, needs: Needs) -> None:
        """Refuses a deploy.wheels that lacks a package altogether, unless the wheelhouse is here already."""
        folder = self.cluster.supply.wheels
        if folder and not any(
            cached_files(self._folder(needs, *one)) for one in self._options(target, needs)
        ):
            require_packages(folder, [*needs.torch[:1], *self._requirements(needs)], target)

    def python(self, target: Target, version: str = STANDALONE) -> Upload:
        """The standalone Python for this platform, as an archive."""
        channel = self.cluster.supply.conda_channel
        folder = cache_folder(self.cluster) / "pythons" / f"{target.platform}-py{version}-{digest(channel)}"

        def fill(partial: Path) -> None:
            self.say(f"gathering a standalone Python {version} for {target.platform}")
            _pack_python(partial, replace(target, python=version), channel, self.cluster.stall_timeout)

        return ensure_cached(folder, fill)[0]

    def ggml(self, target: Target) -> Upload:
        """ggml's Vulkan backend for this platform, as a wheel."""
        channel = self.cluster.supply.conda_channel
        folder = cache_folder(self.cluster) / "ggml" / f"{target.platform}-{digest([ggml.SPEC, channel])}"

        def fill(partial: Path) -> None:
            self.say(f"gathering ggml's Vulkan backend for {target.platform}")
            pack_ggml(partial, target, channel, self.cluster.stall_timeout)

        return ensure_cached(folder, fill)[0]

    def _options(self, target: Target, needs: Needs) -> Iterator[tuple[Target, str | None]]:
        """The pairs of Python and torch to try, best first. The torch build matters more than the Python."""
        pythons = dict.fromkeys(
            python for python in (target.python, needs.standalone) if python in needs.pythons
        )
        builds = needs.torch[-1:] if target.os == "darwin" else needs.torch  # which has only one
        for torch in builds if builds and not self.cluster.supply.index else [None]:
            for python in pythons:
                yield replace(target, python=python), torch

    def _requirements(self, needs: Needs) -> list[str]:
        return [UV] if self.cluster.supply.index else [UV, *needs.requirements]

    def _terms(self, needs: Needs) -> Terms:
        """deploy.wheels and deploy.index replace the sources that a requirements.txt names."""
        if self.cluster.supply.index:
            return Terms()
        return replace(needs.terms, options=()) if self.cluster.supply.wheels else needs.terms

    def _folder(self, needs: Needs, target: Target, torch: str | None) -> Path:
        wheels = self.cluster.supply.wheels
        terms = self._terms(needs)
        key = digest([self._requirements(needs), torch, str(wheels), *terms.key])
        key += OWN if wheels or terms.options or terms.direct else ""
        return cache_folder(self.cluster) / "wheels" / f"{target}-{key}"

    def _gather_first(
        self, needs: Needs, options: list[tuple[Target, str | None]]
    ) -> tuple[Target, str | None]:
        refusals = []
        for target, torch in options:
            try:
                self._gather(needs, target, torch)
            except Unavailable as refusal:
                refusals.append(refusal)
            else:
                return target, torch
        raise refusals[0]

    def _gather(self, needs: Needs, target: Target, torch: str | None) -> None:
        def fill(partial: Path) -> None:
            self.say(f"gathering wheels for {target}" + (f" with {torch}" if torch else ""))
            if needs.build == "cpu" and target.os == "linux" and torch in needs.torch[1:]:
                self.say("no CPU build of torch is to be had; the default build may bring gigabytes of CUDA")
            wheels, others = self.cluster.supply.wheels, partial.parent.glob(f"*/{CONTENTS}")
            at_hand = [] if wheels else [file for one in others for file in _from_indexes(one.parent)]
            downloader = WheelDownloader(target, wheels, self.cluster.stall_timeout, self.say, at_hand)
            terms = self._terms(needs)
            if terms.options:  # their index need not have it
                downloader.gather(partial, [UV], None)
            given = [(self._direct(one, target)[1], one.extras) for one in terms.direct]
            wanted = [*self._requirements(needs), *(_put_in(partial, *one) for one in given)]
            with _without_secrets(terms.options):
                theirs = replace(downloader, options=terms.options, constraints=terms.constraints)
                replace(theirs, given=[file for file, _ in given]).gather(partial, wanted, torch)
            require_hashes(partial, terms.hashes)

        ensure_cached(self._folder(needs, target, torch), fill)


def _put_in(folder: Path, wheel: Path, extras: str) -> str:
    """Returns the requirement that this wheel meets."""
    shutil.copy(wheel, folder)
    name, version = parse_wheel_filename(wheel.name)[:2]
    return f"{name}{extras}=={version}"


@contextlib.contextmanager
def _without_secrets(options: Sequence[str]) -> Iterator[None]:
    """Masks the values of the URLs' variables in pip's log. In a path, nothing else tells them apart."""
    try:
        yield
    except Refusal as refusal:
        log = refusal.log
        for value in filter(None, map(os.environ.get, VARIABLE.findall(" ".join(options)))):
            log = log.replace(value, MASK)
        raise type(refusal)(refusal.findings, permanent=refusal.permanent, log=log) from None


def ensure_cached(folder: Path, fill: Callable[[Path], None]) -> list[Upload]:
    """The files of a folder of the cache, which `fill` makes unless all are there."""
    if not cached_files(folder):
        with locked(folder.parent / "lock", CACHE_LOCK_WAIT):
            if not cached_files(folder):
                with staged(folder) as partial:
                    fill(partial)
                    made = filter(Path.is_file, sorted(partial.iterdir()))
                    files = {file.name: [size_of(file), sha256_file(file)] for file in made}
                    write_json(partial / CONTENTS, {"format": FORMAT, "files": files})
    return cached_files(folder)


def cached_files(folder: Path) -> list[Upload]:
    """The folder's files, or none unless all are there."""
    files = (read_stored(folder / CONTENTS, {"files": {str: [int, str]}}) or {}).get("files", {})
    if any(size_of(folder / name) != size for name, (size, _) in files.items()):
        return []
    return [Upload(name, [Span.whole(folder / name)], sha256) for name, (_, sha256) in files.items()]


def _from_indexes(folder: Path) -> list[Path]:
    """A wheelhouse's files, unless they came from deploy.wheels, which may hold others of the same name."""
    return [] if folder.name.endswith(OWN) else [folder / wheel.name for wheel in cached_files(folder)]


def _pack_python(folder: Path, target: Target, channel: str, stall: float) -> None:
    """Make the archive of a Python from conda in `folder`. It runs wherever it is unpacked."""
    work, tag = folder / "work", target.python.replace(".", "")
    build = f"*_cp{tag}" if target.python >= "3.13" else "*cpython"  # not the free-threaded one
    try:
        install = install_conda(work, target, channel, f"python {target.python}.* {build}")
        asyncio.run(_until_stalled(install, folder, stall))
    except Exception as error:  # rattler has no common base for its errors
        cause = f"Cannot get Python {target.python} for {target.platform} from {channel}: {error}"
        fix = "Run `fdl-deploy fetch` while online, or set deploy.conda_channel to a mirror."
        raise refuse("no-standalone-python", cause, fix) from None
    with tarfile.open(folder / ARCHIVE, "w:gz", compresslevel=3) as archive:
        for entry in sorted((work / "prefix").iterdir()):
            if entry.name not in UNUSED:
                archive.add(entry, entry.name, filter=_anonymous)
    remove(work)


def pack_ggml(folder: Path, target: Target, channel: str, stall: float) -> None:
    """Make the wheel of ggml's libraries in `folder`. They need none of the package's dependencies."""
    work = folder / "work"
    try:
        install = install_conda(work, target, channel, ggml.SPEC, alone=True)
        asyncio.run(_until_stalled(install, folder, stall))
        ggml.write_wheel(folder, work / "prefix", next(work.glob("packages/*/info/licenses/LICENSE")), target)
    except Exception as error:  # rattler has no common base for its errors
        cause = f"Cannot get {ggml.SPEC} for {target.platform} from {channel}: {error}"
        fix = "Run `fdl-deploy fetch` while online, or set deploy.conda_channel to a mirror."
        raise refuse("no-ggml", cause, fix) from None
    remove(work)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


async def _until_stalled(work: Awaitable[None], folder: Path, stall: float) -> None:
    """Await `work`, and time out once the disk's free space has not changed for `stall` seconds."""
    task, free = asyncio.ensure_future(work), None
    while not task.done():
        if free == (free := free_bytes(folder)):
            raise TimeoutError(f"no progress for {stall:.0f} s")
        await asyncio.wait([task], timeout=stall)
    task.result()


async def install_conda(work: Path, target: Target, channel: str, spec: str, *, alone: bool = False) -> None:
    """Install one package in `work`/prefix, `alone` or with all that it needs."""
    import rattler

    system = (
        {"__osx": "14.0"} if target.os == "darwin" else {"__linux": "4.18", "__glibc": "{}.{}".format(*GLIBC)}
    )
    subdir = rattler.Subdir(CONDA_SUBDIRS[target.platform])
    gateway, platforms = rattler.Gateway(cache_dir=work / "index"), [subdir, rattler.Subdir("noarch")]
    records: list[Any]
    if alone:
        found = await gateway.query([channel], platforms, [spec], recursive=False)
        records = sorted((one for some in found for one in some), key=lambda one: one.file_name)[-1:]
        if not records:
            raise LookupError("the channel has no such package")
    else:
        virtual = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in {"__unix": "0", **system}.items()
        ]
        records = await rattler.solve(
            [channel], [spec], gateway=gateway, platforms=platforms, virtual_packages=virtual
        )
    await rattler.install(
        records,
        target_prefix=work / "prefix",
        cache_dir=work / "packages",
        platform=subdir,
        execute_link_scripts=False,
        show_progress=False,
    )
