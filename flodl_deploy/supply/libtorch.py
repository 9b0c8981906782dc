"""Downloads libtorch's archives to the control node's cache, once for all hosts."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from flodl_modules.module_utils.base.files import digest, remove, staged, write_json
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import FORMAT, NUMBER, is_refusal, read_stored
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.libtorch.archive import Archive, BadArchive
from flodl_modules.module_utils.libtorch.ensure import download_named
from flodl_modules.module_utils.libtorch.fetch import Checksums, downloaded
from flodl_modules.module_utils.libtorch.origin import Origin
from flodl_modules.module_utils.libtorch.store import Turn, take_turn
from flodl_modules.module_utils.system.variants import VARIANTS, Variant, vendor_of

from ..config import Cluster, Host
from ..records import cache_folder
from .target import Target
from .wheels import Unavailable, WheelDownloader

# What PyPI's torch 2.10 is built for. Its version has no +suffix that would tell.
ON_PYPI = {"linux-x86_64": "cu128", "linux-aarch64": "cpu", "darwin-arm64": "cpu"}


def origin_of(cluster: Cluster) -> Origin:
    supply = cluster.supply
    return Origin(supply.libtorch_mirror, supply.libtorch_wheel, supply.libtorch_sha256)


def wanted_by(host: Host) -> str | None:
    """The libtorch variant that a host asks for. A listed worker's `arch` overrides the recipe's."""
    return host.worker.arch if host.worker else host.join.libtorch if host.join else None


@dataclass(frozen=True)
class LibtorchCache:
    folder: Path
    origin: Origin
    wheels: Path | None  # deploy.wheels
    stall: float
    say: Say

    def archives(self, variant: Variant, platform: str) -> list[Archive]:
        """What to unpack on such a host, libtorch's own archive first. Once cached, it needs no network."""
        target, asked = Target.named(platform, "libtorch"), time.time()
        failure = self.folder / f"{variant.folder}-{platform}.failure"
        with take_turn(self.folder / "lock", self.say, self.stall) as turn:
            # Or each waiting host would sit through the same dead mirror in its turn.
            last = read_stored(failure, {"at": NUMBER, "origin": str})
            is_fresh = last and asked < last["at"] <= time.time() and is_refusal(last)
            if last and is_fresh and last["origin"] == digest(self.origin.to_json()):
                raise Refusal.from_json(last)
            remove(failure)
            try:
                return self._obtain(variant, target, turn)
            except Refusal as refusal:
                note = {"format": FORMAT, "at": time.time(), "origin": digest(self.origin.to_json())}
                write_json(failure, {**note, **refusal.to_json()})
                raise

    def _obtain(self, variant: Variant, target: Target, turn: Turn) -> list[Archive]:
        checksums = Checksums(self.folder / "checksums.json")

        def vetted(path: Path, source: str, *, main: bool = True) -> Archive:
            archive = checksums.read(path, source, turn)
            checksums.check(archive, self.origin.allowed(variant) if main else ())
            if main:
                archive.build(variant, self.origin.version)
            if not checksums.knows(archive):  # a damaged file must not become the one on record
                archive.test(turn.beat)
            checksums.record(archive)
            return archive

        def all_vetted(files: Sequence[Path]) -> list[Archive]:
            return [vetted(file, str(file), main=file == files[0]) for file in files]

        folder = self.folder / f"{variant.folder}-{self.origin.version}-{target.platform}"
        if url := self.origin.url(variant, target.platform):
            return [downloaded(url, folder, turn, vetted, offline=True)]
        if not self.origin.needs_pip(target.platform):
            return all_vetted(self.origin.files(variant, target.platform))
        folder = folder.with_name(folder.name + "-wheels")
        if not any(folder.glob("torch-*.whl")):
            self._gather(folder, variant, target, turn)
        try:
            return all_vetted([*folder.glob("torch-*.whl"), *sorted(folder.glob("nvidia_*.whl"))])
        except BadArchive:
            remove(folder)
            raise

    def _gather(self, folder: Path, variant: Variant, target: Target, turn: Turn) -> None:
        def say(text: str) -> None:
            turn.beat()
            self.say(text)

        downloader = WheelDownloader(target, self.wheels, self.stall, say)
        plain = f"torch=={self.origin.version}"
        say(f"gathering {plain}+{variant.name} for {target.platform}")
        with staged(folder) as partial:
            try:
                downloader.gather_libraries(partial, f"{plain}+{variant.name}")
            except Unavailable:
                if ON_PYPI[target.platform] != variant.name:
                    raise
                downloader.gather_libraries(partial, plain.replace("==", "==="))


def fetch_libtorch(
    cluster: Cluster, platforms: Iterable[str], say: Say, *, auto: Sequence[str] = ()
) -> list[Archive]:
    """Download what the cluster's hosts ask for, touching none of them.

    Without a probe, `libtorch: auto` stands for the variants in `auto`, else the best one for NVIDIA.
    """
    best = next(variant.name for variant in VARIANTS if variant.cuda)
    asked = {wanted_by(host) for host in cluster.hosts or (cluster.host_defaults,)}
    cache = LibtorchCache(
        cache_folder(cluster) / "libtorch",
        origin_of(cluster),
        cluster.supply.wheels,
        cluster.stall_timeout,
        say,
    )
    archives = []
    for platform in dict.fromkeys(platforms):
        on_mac = platform.startswith("darwin")
        names = asked | (set(auto or ["cpu" if on_mac else best]) if "auto" in asked else set())
        variants = {download_named(name) for name in names if name}
        for variant in VARIANTS:
            if variant in variants and (not on_mac or vendor_of(variant.folder) == "cpu"):
                archives += cache.archives(variant, platform)
    return archives
