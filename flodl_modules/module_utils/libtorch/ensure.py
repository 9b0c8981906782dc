"""Brings a host to the libtorch that is wanted. The module and the agent both call `ensure_libtorch`."""

from __future__ import annotations

import contextlib
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from ..base.diffs import some
from ..base.files import remove, write_atomically
from ..base.findings import Refusal, refuse
from ..base.looks import read, side_by_side
from ..base.owned import SAVED, seal, set_aside
from ..base.progress import Say
from ..system.gpus.gpu import Gpu
from ..system.variants import VARIANTS, Variant, variant_named
from .archive import Archive
from .fetch import Checksums, downloaded
from .judge import Judge, Unusable
from .macho import relink_libomp
from .origin import Origin, names, this_platform
from .sharing import Sharing
from .store import (
    Libtorch,
    Store,
    Turn,
    arch_note,
    damaged_libraries,
    flush,
    precompiled,
    receipt,
    take_turn,
    unpacked_identity,
    write_receipt,
)

STALL = 120.0
# Told before any change: the variant, whether it will be installed, and whether it will be activated.
Claim = Callable[[Store, str, bool, bool], None]


@dataclass(frozen=True)
class Outcome:
    active: Libtorch | None  # None: there is none, or the wanted one is not installed yet
    changes: tuple[str, ...] = ()  # made, or in check mode due
    why: str = ""  # what `auto` chose, and why
    before: str | None = None  # what `.active` named
    after: str | None = None
    lacks: str | None = None  # the variant whose archive is still needed
    identity: str | None = None  # that which the wanted one has or will have, where that is known

    @property
    def changed(self) -> bool:
        return bool(self.changes)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "changed": self.changed, "active": self.active and self.active.to_json()}


def ensure_libtorch(
    root: Path,
    wanted: str | None,
    gpus: Sequence[Gpu],
    *,
    origin: Origin | None = None,
    env: Mapping[str, str] | None = None,
    stall: float = STALL,
    say: Say = lambda text: None,
    delivered: Sequence[Archive] | None = None,
    switch: bool = True,
    claim: Claim | None = None,
    site: tuple[str, str] | None = None,
    check: bool,
) -> Outcome:
    """Install and activate `wanted` under `root`/libtorch, as the current user.

    `wanted` is auto, a variant, or a folder such as precompiled/cu128 or builds/sm61. With None nothing is
    written. Whatever is returned as active loads and covers the offered `gpus`; anything else is refused.
    `env` is laid over this process's environment, as for the job. With `delivered`, which may be empty,
    nothing is downloaded. Without `switch`, an `.active` that names another variant is left as it is.
    `site` names the cluster and the host. An `.active` that another cluster runs on is then left too.
    """
    origin, env = origin or Origin(), env or {}
    store = Store.under(root, {**os.environ, **env})
    judge = Judge(gpus, env, stall, origin.takes_wheel(this_platform()))
    before = store.active()
    sharing = Sharing(store.folder, *site) if site else None
    chosen = sharing.chosen(before) if sharing else before
    if wanted is None:
        active = judge.examine(chosen, store.folder / chosen) if chosen else None
        return Outcome(active, before=before, after=before)

    target, why = _resolve(wanted, store, judge, chosen)
    if isinstance(target, str):
        job, name = None, target
        found: Libtorch | str = judge.examine(name, store.folder / name)
    else:
        job, name = _Job(store, judge, origin, target), precompiled(target)
        found = job.installed()
    beside = switch and before != name and sharing and sharing.is_anothers(before)
    switch = switch and not beside
    after = name if switch or not before else before
    changes = [f"install libtorch {name} ({found})"] if isinstance(found, str) else []
    changes += [f"write {name}/.arch"] if job and not changes and job.lacks_arch() else []
    changes += [f"activate libtorch {name}"] if after != before else []
    changes += [f"use libtorch {name} in this cluster"] if beside and chosen != name else []
    lacks = job.variant.name if job and isinstance(found, str) else None
    outcome = Outcome(None if isinstance(found, str) else found, tuple(changes), why, before, after, lacks)
    outcome = replace(
        outcome, identity=found.identity if isinstance(found, Libtorch) else job.mended() if job else None
    )
    if claim and not check:
        claim(store, name, bool(lacks), after != before)
    untidy = job and (store.staging.exists() or store.downloads(job.variant).exists())
    if check or not (changes or untidy) or (lacks and delivered is not None and not delivered):
        return outcome

    with take_turn(store.folder / ".lock", say, stall) as turn:
        if job:
            outcome = replace(outcome, active=job.converge(delivered, turn), lacks=None)
        if claim and lacks:
            claim(store, name, False, False)
        if store.active() != name and (switch or not store.active()):
            store.activate(name)
        if job:
            remove(store.downloads(job.variant))
    return outcome


def download_named(name: str) -> Variant | None:
    return variant_named(name) or next(
        (one for one in VARIANTS if precompiled(one) == name.rstrip("/")), None
    )


def _resolve(wanted: str, store: Store, judge: Judge, chosen: str | None) -> tuple[Variant | str, str]:
    """A download, or the name of a folder that is only verified; and for `auto` the reason."""
    if wanted == "auto":
        return _auto(store, judge, chosen)
    if variant := download_named(wanted):
        if objections := judge.objections(variant):
            raise Refusal(objections, permanent=True)
        return variant, ""
    if "/" not in wanted and not os.path.isdir(store.folder / wanted):
        fix = f"Use auto, one of {names()}, or builds/NAME."
        raise refuse("libtorch-bad-setting", f"There is no libtorch variant {wanted}.", fix, permanent=True)
    if not os.path.isdir(store.folder / wanted):
        cause = f"{store.folder / wanted} does not exist, and it is not a download."
        raise refuse("libtorch-missing", cause, "Compile it there with `fdl libtorch build`.", permanent=True)
    return wanted.rstrip("/"), ""


def _auto(store: Store, judge: Judge, chosen: str | None) -> tuple[Variant | str, str]:
    """A compiled variant took hours, so one that is active and fits is never displaced."""

    def fitting(builds: Sequence[str]) -> tuple[str, str] | None:
        for name in builds:
            with contextlib.suppress(Refusal):
                if judge.examine(name, store.folder / name).vendor != "cpu" or not judge.offered:
                    return name, f"auto chose {name}: floDl compiled it, it loads, and it suits this host."
        return None

    try:
        return fitting([name for name in store.builds() if name == chosen]) or judge.choose()
    except Refusal:
        if compiled := fitting(store.builds()):
            return compiled
        raise


@dataclass(frozen=True)
class _Job:
    """One download's way into the store."""

    store: Store
    judge: Judge
    origin: Origin
    variant: Variant

    @property
    def folder(self) -> Path:
        return self.store.folder / precompiled(self.variant)

    def _mismatch(self) -> str | None:
        if not os.path.isdir(self.folder):
            return "it is missing"
        version = read(self.folder / "build-version").strip()
        if version.partition("+")[0] != self.origin.version:
            return f"it is version {version or 'unknown'}"
        ours, allowed = receipt(self.folder), self.origin.allowed(self.variant)
        if allowed and ours.get("sha256") not in allowed:
            return "it is not from the archive whose SHA-256 is given"
        return None

    def installed(self) -> Libtorch | str:
        """The variant, or why it has to be installed."""
        if mismatch := self._mismatch():
            return mismatch
        if faults := damaged_libraries(self.folder):
            return some(faults)
        try:
            return self.judge.examine(precompiled(self.variant), self.folder)
        except Unusable:
            return "it does not load"

    def mended(self) -> str | None:
        """The identity that it gets back, if only its libraries are at fault."""
        if self._mismatch() is None and receipt(self.folder):
            return unpacked_identity(precompiled(self.variant), self.folder)
        return None

    def lacks_arch(self) -> bool:
        return "archs=" not in read(self.folder / ".arch")

    def converge(self, delivered: Sequence[Archive] | None, turn: Turn) -> Libtorch:
        remove(self.store.staging)
        found = self.installed()  # again: whoever held the lock may have done the work
        if isinstance(found, str):
            try:
                found = self._install(delivered, turn) if delivered else self._obtain(turn)
            finally:
                remove(self.store.staging)
        elif self.lacks_arch():
            if os.path.lexists(self.folder / ".arch"):
                set_aside(self.folder / ".arch", self.store.folder / SAVED)
            self._write_arch(self.folder)
        return found

    def _obtain(self, turn: Turn) -> Libtorch:
        system, checksums = this_platform(), Checksums(self.store.folder / ".checksums.json")
        if self.origin.needs_pip(system):
            cause = (
                f"libtorch {self.variant.name} for {system} comes from a wheel that this host cannot gather."
            )
            fix = (
                "Run `fdl-deploy up`, or set deploy.libtorch_wheel to the path of a torch wheel on this host."
            )
            raise refuse("libtorch-archive-missing", cause, fix, permanent=True)

        def install(*files: tuple[Path, str]) -> Libtorch:
            archives = [checksums.read(path, source, turn) for path, source in files]
            checksums.check(archives[0], self.origin.allowed(self.variant))
            return self._install(archives, turn, checksums)

        url = self.origin.url(self.variant, system)
        if url is None:
            return install(*((path, str(path)) for path in self.origin.files(self.variant, system)))
        folder = self.store.downloads(self.variant)
        return downloaded(url, folder, turn, lambda path, source: install((path, source)), offline=False)

    def _install(
        self, archives: Sequence[Archive], turn: Turn, checksums: Checksums | None = None
    ) -> Libtorch:
        name, staged, main = precompiled(self.variant), self.store.staging / self.variant.folder, archives[0]
        build = main.build(self.variant, self.origin.version)
        remove(staged)
        for archive in archives:
            archive.unpack(staged, turn.meter)
        relink_libomp(staged / "lib")
        write_atomically(staged / "build-version", build + "\n")
        self._write_arch(staged)
        write_receipt(staged, main.sha256)
        candidate = self.judge.examine(name, staged)
        # The disk works while the library loads, which leaves `put` little to wait for.
        side_by_side(
            [lambda: self.judge.load(candidate, main.source), lambda: flush(staged), lambda: seal(staged)]
        )
        if checksums:
            checksums.record(main)
        turn.beat()
        self.store.put(staged, name)
        return replace(candidate, folder=self.folder)

    def _write_arch(self, folder: Path) -> None:
        write_atomically(folder / ".arch", arch_note(self.variant, self.origin.version, platform.machine()))
