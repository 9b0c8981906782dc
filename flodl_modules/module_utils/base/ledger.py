"""Detects changed files without reading them again.

A folder that is written once gets stamps: each file's size and time. Weight files get a `Ledger`, which adds
their hashes.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Dict, List

from .digests import Digests, digests_of
from .files import digest, remove, write_json
from .layout import FORMAT, has_shape, optional, read_stored

# By folder, then by name. Times are whole seconds, which is all that an image or a tar file keeps.
Stamps = Dict[str, Dict[str, List[int]]]
STAMPED = {"stamps": {str: dict}}  # `damage` takes any entry, which spares a second pass over them
_LEDGER = {"files": {str: {"sha256": str, **optional(parts=(dict, None))}}}


def take_stamps(root: Path) -> Stamps:
    """Python's bytecode is left out, as it comes and goes."""
    stamps = {}
    for parent, children, files in os.walk(root):
        children[:] = [child for child in children if child != "__pycache__"]
        found = {name: os.lstat(os.path.join(parent, name)) for name in files}
        stamps[os.path.relpath(parent, root)] = {
            name: [status.st_size, int(status.st_mtime)] for name, status in found.items()
        }
    return stamps


def damage(root: Path, stamps: Stamps) -> list[str]:
    """Each file that is no longer as it was, in words. A file that was added is none of our business."""
    faults = []
    for folder, files in stamps.items():
        prefix = f"{root}/{folder}/"  # plain strings: an environment with torch has 15,000 files
        for name, known in files.items():
            try:
                status = os.lstat(prefix + name)
            except (FileNotFoundError, NotADirectoryError):
                fault = "is missing"
            else:
                if [status.st_size, int(status.st_mtime)] == known:
                    continue
                is_shorter = has_shape(known, [int, int]) and status.st_size < known[0]
                fault = "is truncated" if is_shorter else "was changed"
            faults.append(f"{os.path.normpath(os.path.join(folder, name))} {fault}")
    return faults


def stamp(file: Path) -> list[int]:
    """Its size and exact time. Use it where a recorded hash can settle a difference."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _ctime(file: Path) -> int:
    """The inode's change time. Every write moves it, and no program can set it back."""
    return file.stat().st_ctime_ns


class Ledger:
    """An entry has the file's `sha256`, that of each of its `parts`, its `stamp` and its `ctime`.

    A file whose stamp has changed is another file. One that has kept its stamp and lost its hash is damaged.
    """

    def __init__(self, path: Path | None, read: Callable[[Path], Digests] = digests_of) -> None:
        self._read = read
        stored = path and read_stored(path, _LEDGER, entries="files")
        self._files: dict[str, Any] = stored["files"] if stored else {}
        self.written_to = path

    def _valid_entry(self, file: Path) -> dict[str, Any]:
        """The file's entry, if its size and time are still those."""
        entry = self._files.get(str(file))
        return entry if entry and file.exists() and entry.get("stamp") == stamp(file) else {}

    def hash_of(self, file: Path) -> str | None:
        """None for a file that is unknown, has changed, or was found damaged."""
        return None if self.is_damaged(file) else self._valid_entry(file).get("sha256")

    def last_hash(self, file: Path) -> str | None:
        """What the file was when it was recorded, whatever has become of it since."""
        return self._files[str(file)]["sha256"] if str(file) in self._files else None

    def parts(self, file: Path) -> dict[str, str] | None:
        """Likewise for each of its tensors. An entry that an older release wrote has none until verified."""
        parts: dict[str, str] | None = self._files.get(str(file), {}).get("parts")
        return parts

    def is_damaged(self, file: Path) -> bool:
        entry = self._valid_entry(file)
        return bool(entry.get("damaged")) and entry.get("ctime") == _ctime(file)

    def is_in_doubt(self, file: Path) -> bool:
        """Whether it may have been written to since it was read, though its size and time are the same."""
        entry = self._valid_entry(file)
        return bool(entry) and entry.get("ctime") != _ctime(file)

    def record(self, file: Path, digests: Digests | None = None) -> str:
        """Take the file as it is now for what it must be. Returns its hash."""
        status = {"stamp": stamp(file), "ctime": _ctime(file)}
        found = digests or self._read(file)
        self._store(file, {"sha256": found.sha256, "parts": found.parts, **status})
        return found.sha256

    def verify(self, file: Path) -> bool:
        """Read a recorded file again. True if it is as recorded."""
        entry, ctime = self._files[str(file)], _ctime(file)
        found = self._read(file)
        if found.sha256 != entry["sha256"]:
            self.mark_damaged(file)
            return False
        self._store(
            file, {"sha256": found.sha256, "parts": found.parts, "stamp": entry["stamp"], "ctime": ctime}
        )
        return True

    def mark_damaged(self, file: Path) -> None:
        self._store(file, {**self._files[str(file)], "damaged": True, "ctime": _ctime(file)})

    def _store(self, file: Path, entry: dict[str, Any]) -> None:
        if self._files.get(str(file)) != entry:
            self._files = {name: one for name, one in self._files.items() if Path(name).exists()}
            self._files[str(file)] = entry
            if self.written_to:
                write_json(self.written_to, {"format": FORMAT, "files": self._files})


@dataclass(frozen=True)
class DamageReports:
    """The files that a running service has found damaged, for the next deploy to look at.

    Only a deploy writes a store's ledger. A report lapses when its file is written to or replaced.
    """

    folder: Path

    def _path(self, file: Path) -> Path:
        return self.folder / f"{digest(str(file))}.json"

    def add(self, file: Path) -> None:
        with contextlib.suppress(OSError):  # on a full disk the file is just found damaged again
            write_json(self._path(file), {"format": FORMAT, "file": str(file), "ctime": _ctime(file)})

    def has(self, file: Path) -> bool:
        report = read_stored(self._path(file), {"ctime": int}) if os.path.exists(self._path(file)) else None
        return report is not None and file.exists() and report.get("ctime") == _ctime(file)

    def clear(self, file: Path) -> None:
        remove(self._path(file))
