"""The folder `libtorch/` as floDl lays it out, its lock, and the environment of a program that uses it.

One installer at a time. Others wait for as long as it makes progress.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from ..base.files import digest, exchange, locked, remove, write_atomically, write_json
from ..base.findings import Refusal
from ..base.installed import NAME as INSTALLED
from ..base.layout import FORMAT, read_stored
from ..base.ledger import STAMPED, damage, take_stamps
from ..base.looks import entries, read
from ..base.owned import SAVED, set_aside, take_back, written_in
from ..base.progress import Meter, Say
from ..system.gpus.amd import runtime_folder
from ..system.variants import Variant

RECEIPT = ".receipt.json"
REMOVING = ".removing-"
FEATURES = {"nvidia": "cuda", "amd": "rocm"}


@dataclass(frozen=True)
class Libtorch:
    """A variant that is installed."""

    name: str  # precompiled/cu128
    folder: Path
    vendor: str  # nvidia, amd or cpu
    identity: str  # changes when its libraries do

    @classmethod
    def at(cls, name: str, folder: Path, vendor: str) -> Libtorch:
        if receipt(folder) and not damaged_libraries(folder):
            return cls(name, folder, vendor, unpacked_identity(name, folder))
        libraries = [(file.name, file.stat()) for file in _libraries(folder)]
        stamps = [(file, status.st_size, int(status.st_mtime)) for file, status in libraries]
        return cls(name, folder, vendor, digest([name, stamps]))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Libtorch:
        return cls(data["name"], Path(data["folder"]), data["vendor"], data["identity"])

    def to_json(self) -> dict[str, str]:
        return {
            "name": self.name,
            "folder": str(self.folder),
            "vendor": self.vendor,
            "identity": self.identity,
        }


def libtorch_environment(libtorch: Libtorch, inherited: Mapping[str, str]) -> dict[str, str]:
    """What floDl lays over `inherited` to build or run a program."""
    search = [str(libtorch.folder / "lib"), *inherited.get("LD_LIBRARY_PATH", "").split(":")]
    if libtorch.vendor == "amd":  # the bundled runtime can crash on the system's kernel driver
        fallback = Path(inherited.get("ROCM_PATH") or "/opt/rocm", "lib")
        search.insert(0, str(runtime_folder(Path("/"), inherited) or fallback))
    return {
        "LIBTORCH_PATH": str(libtorch.folder),
        "LD_LIBRARY_PATH": ":".join(dict.fromkeys(filter(None, search))),
        "FDL_GPU_FEATURE": FEATURES.get(libtorch.vendor, ""),
    }


@dataclass(frozen=True)
class Store:
    folder: Path
    pointer: Path

    @classmethod
    def under(cls, root: Path, env: Mapping[str, str]) -> Store:
        folder, case = Path(os.path.abspath(root), "libtorch"), env.get("FDL_LIBTORCH_CASE", "").strip()
        return cls(folder, folder / (f".active.{case}" if case else ".active"))

    @property
    def staging(self) -> Path:
        return self.folder / "precompiled/.staging"

    def downloads(self, variant: Variant) -> Path:
        return self.folder / f".download-{variant.folder}"

    def active(self) -> str | None:
        return read(self.pointer).strip().partition("\n")[0].strip() or None

    def activate(self, name: str) -> None:
        write_atomically(self.pointer, name + "\n")

    def builds(self) -> list[str]:
        return [f"builds/{folder.name}" for folder in entries(self.folder / "builds") if folder.is_dir()]

    def put(self, staged: Path, name: str) -> None:
        """Move a finished folder to its place in one step. What lay there becomes NAME-previous."""
        place = self.folder / name
        flush(staged)
        if not os.path.lexists(place):
            staged.rename(place)
            return
        previous = self._make_way(name)
        staged.rename(previous)  # so that the old folder never lies in `staging`, which the next run empties
        swap(previous, place)

    def _make_way(self, name: str) -> Path:
        """A free name for the folder that is replaced. A copy of ours never takes that of the user's."""
        previous = self.folder / f"{name}-previous"
        if not os.path.lexists(previous):
            return previous
        older = Path(f"{previous}-{time.time_ns()}")
        if self.active() == f"{name}-previous" or (receipt(self.folder / name) and not receipt(previous)):
            return older
        previous.rename(older)
        if not (self.folder / INSTALLED).exists():  # no deploy prunes here, and none can roll back
            for folder in replaced_copies(self.folder, name):
                if receipt(folder) and not folder.is_symlink():
                    discard(folder)
        return previous


def swap(one: Path, other: Path) -> None:
    if not exchange(one, other):
        between = Path(f"{other}-previous-{time.time_ns()}")
        other.rename(between)
        one.rename(other)
        between.rename(one)


def replaced_copies(folder: Path, name: str) -> list[Path]:
    """The folders that a variant has been, ours and the user's."""
    return sorted([*folder.glob(f"{name}-previous"), *folder.glob(f"{name}-previous-{'[0-9]' * 19}")])


def discard(variant: Path) -> None:
    """Under another name, since half a variant without its receipt would pass for the user's."""
    doomed, saved = (
        variant.with_name(REMOVING + variant.name.replace(REMOVING, "")),
        variant.parents[1] / SAVED,
    )
    if doomed != variant:
        remove(doomed)
        with contextlib.suppress(FileNotFoundError):  # another host was quicker
            for path in take_back(variant, written_in(variant), check=True).others:
                set_aside(path, saved)
            variant.rename(doomed)
    remove(doomed)


def precompiled(variant: Variant) -> str:
    return f"precompiled/{variant.folder}"


def receipt(folder: Path) -> dict[str, Any]:
    """What we unpacked there. Empty for a variant that floDl installed."""
    return read_stored(folder / RECEIPT, {"sha256": str, **STAMPED}) or {}


def arch_note(variant: Variant, version: str, machine: str) -> str:
    lines = [f"cuda={variant.cuda or 'none'}", f"torch={version}", f"archs={variant.archs_on(machine)}"]
    return "\n".join([*lines, "source=precompiled", f"variant={variant.name}", ""])


def write_receipt(folder: Path, sha256: str) -> None:
    write_json(folder / RECEIPT, {"format": FORMAT, "sha256": sha256, "stamps": take_stamps(folder / "lib")})


def unpacked_identity(name: str, folder: Path) -> str:
    """It goes by the archive, so a repair calls for no new build."""
    return digest([name, receipt(folder)["sha256"]])


def damaged_libraries(folder: Path) -> list[str]:
    return damage(folder / "lib", receipt(folder).get("stamps", {}))


def _libraries(folder: Path) -> list[Path]:
    return [file for file in entries(folder / "lib") if os.path.isfile(file)]


def flush(folder: Path) -> None:
    """Or a power loss could leave the new name on empty files. One call costs far less than 10,000 fsyncs."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "syncfs"):
        return os.sync()
    handle = os.open(folder, os.O_RDONLY)
    try:
        if libc.syncfs(handle) and (code := ctypes.get_errno()) != errno.ENOSYS:
            raise OSError(code, os.strerror(code), str(folder))
    finally:
        os.close(handle)


@dataclass
class Turn:
    lock: Path
    say: Say
    stall: float
    _touched: float = 0.0

    def meter(self, what: str, total: int) -> Callable[[int], None]:
        meter = Meter(self.say, what, total)

        def advance(size: int) -> None:
            meter.advance(size)
            self.beat()

        return advance

    def beat(self, _: object = None) -> None:
        """Show those who wait that the work goes on."""
        if time.monotonic() - self._touched > min(1.0, self.stall / 4):
            self._touched = time.monotonic()
            os.utime(self.lock)


@contextlib.contextmanager
def take_turn(lock: Path, say: Say, stall: float) -> Iterator[Turn]:
    with contextlib.ExitStack() as stack:
        seen = None
        while True:
            try:
                stack.enter_context(locked(lock, 0 if seen is None else 2 * stall))
                break
            except Refusal:
                if seen is None:
                    say("waiting for another process that is fetching or installing libtorch")
                if seen == (seen := lock.stat().st_mtime_ns):
                    raise
        yield Turn(lock, say, stall)
