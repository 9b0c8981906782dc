"""The local folder of `pull`. It replaces only a file that it wrote, and that is still as it wrote it."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from flodl_modules.module_utils.base.files import digest, locked, remove, size_of
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.layout import FORMAT, has_shape

OURS = ".flodl-pull"
Stamp = list[int]  # a host's file's size and time of change


class InTheWay(Exception):
    """A file cannot be put in its place. The text says why."""


class Destination:
    """A file is written apart, where a later pull goes on with it, and is moved when it is whole.

    The ledger has a line for each, written before that move. So no interruption leaves one unrecorded.
    """

    def __init__(self, folder: Path, run: str, number: int) -> None:
        self._folder, self._run, self._number = folder, run, number
        self._ledger = folder / OURS / "ledger.jsonl"
        self._written: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._ledger.parent.mkdir(0o700, exist_ok=True)
        with locked(self._ledger.with_name("lock"), 1), self._ledger.open("a+") as stream:
            stream.seek(0)
            for text in stream:
                with contextlib.suppress(ValueError, LookupError, TypeError):  # a crash has cut it short
                    entry = json.loads(text)
                    if entry["format"] > FORMAT:
                        cause = f"{self._ledger} was written by a newer flodl-deploy."
                        raise refuse(
                            "newer-format", cause, "Upgrade, or name another folder.", permanent=True
                        )
                    if has_shape(entry, {"id": str, "run": int, "stamp": list, "local": list}):
                        self._written[entry["name"]].append(entry)
            yield

    def _entry(self, name: str) -> dict[str, Any] | None:
        """The ledger's line for the file that is there, or None if there is none."""
        parts = name.split("/")
        if {"", ".", ".."} & set(parts) or "\0" in name:
            raise InTheWay("its name leads out of the folder")
        try:
            for depth in range(1, len(parts)):
                if not stat.S_ISDIR(self._folder.joinpath(*parts[:depth]).lstat().st_mode):
                    raise InTheWay(f"{'/'.join(parts[:depth])} here is a file or a link, not a folder")
            found = _identity((self._folder / name).lstat())
        except FileNotFoundError:
            return None
        for entry in reversed(self._written[name]):
            if entry["local"] == found:
                return dict(entry)
        raise InTheWay("the file here is yours, or was edited; move it away to get the host's")

    def has(self, name: str, stamp: Stamp) -> bool:
        entry = self._entry(name)
        return entry is not None and (entry["stamp"], entry["id"]) == (stamp, self._run)

    def _partial(self, name: str, stamp: Stamp) -> Path:
        return self._folder / OURS / digest(name) / digest([self._run, stamp])

    def length(self, name: str, stamp: Stamp) -> int:
        """How much of it an earlier pull has got."""
        return size_of(self._partial(name, stamp))

    def open(self, name: str, stamp: Stamp, offset: int) -> IO[bytes]:
        partial = self._partial(name, stamp)
        if not offset:
            self.discard(name)
        partial.parent.mkdir(exist_ok=True)
        return partial.open("ab")

    def discard(self, name: str) -> None:
        remove(self._folder / OURS / digest(name))

    def finish(self, name: str, stamp: Stamp, mode: int) -> None:
        """Another run's file of that name is kept, as its host may have it no longer."""
        partial, target, earlier = self._partial(name, stamp), self._folder / name, self._entry(name)
        partial.chmod(mode & 0o755 | 0o600)
        os.utime(partial, ns=(stamp[1], stamp[1]))
        if earlier and earlier["id"] != self._run:
            aside = target.with_name(f"{target.name}.run-{earlier['run']}")
            while os.path.lexists(aside):
                aside = aside.with_name(f"{aside.name}~")
            target.rename(aside)
        run = {"id": self._run, "run": self._number}
        entry = {"format": FORMAT, "name": name, **run, "stamp": stamp, "local": _identity(partial.lstat())}
        with self._ledger.open("a") as stream:
            stream.write(f"\n{json.dumps(entry)}\n")
        self._written[name].append(entry)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(target)
        self.discard(name)


def _identity(found: os.stat_result) -> list[int]:
    """A file gets its host's time, so any edit here changes this."""
    return [stat.S_IFMT(found.st_mode), found.st_size, found.st_mtime_ns]
