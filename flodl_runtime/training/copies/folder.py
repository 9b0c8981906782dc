"""One host's checkpoint folder: it lists the script's files, and keeps our copies and our record beside them.

All of ours are hidden files with the time 0, so a script that looks for the newest folder or file finds none.

A host copies its own files too, and makes no hard link: `torch.save` writes over a file in place. The copies
get no folder of their own, which a script may take for a checkpoint.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
import threading
import time
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from flodl_modules.module_utils.base.files import BLOCK, canonical, digest, read_json
from flodl_modules.module_utils.base.findings import gb, refuse
from flodl_modules.module_utils.base.layout import FORMAT, optional, read_stored
from flodl_modules.module_utils.base.mounts import mounts_below
from flodl_modules.module_utils.base.proof import new_nonce

from .files import METADATA, Snapshot, Stamp, Version, View, is_log, is_numbered

OURS = ".flodl"
STATE, COPY, NEW, PARTIAL, ASIDE = (f"{OURS}-{one}" for one in ("state", "copy-", "new-", "part-", "aside-"))
MOST_FILES = 20_000
SYNC_BLOCKS = 256  # so that no one fsync outlasts a peer's patience
_STORED = {
    **optional(serial=int, run=str, cohort=str, hosts=int, ended=str, left=({str: str}, None)),
    **optional(base={str: str}, kept={str: [str]}, wanted={str: [str]}),
}


class Changed(OSError):
    """The script has replaced or deleted a file since it was listed."""


class Folder:
    def __init__(self, root: Path, identity: str) -> None:
        self.root, self.identity = Path(os.path.realpath(root)), identity
        self.state: dict[str, Any] = read_stored(self.root / STATE, _STORED) or {}
        self._turn = threading.Lock()
        self._inspected: dict[tuple[str, Version], list[str] | None] = {}
        self._listed: dict[str, Version] | None = None  # while no file of these is open

    def record(self, **changes: Any) -> None:
        with self._turn:
            self.state = {**self.state, **changes, "format": FORMAT}
            for _ in self.write(STATE, [canonical(self.state).encode()]):
                pass

    def view(self) -> View:
        base, files = self.state.get("base", {}), self.listing()
        writing = set() if files == self._listed else self._being_written()
        self._listed = None if writing & files.keys() else files
        files = {path: one for path, one in files.items() if not (path in writing and is_log(path))}
        self._inspected = {
            key: self._inspected[key] if key in self._inspected else _inspect(self.root / key[0])
            for key in files.items()
        }
        inherited = {path: version for path, version in files.items() if base.get(path) == version}
        cut_short = {path for (path, _), found in self._inspected.items() if found is None}
        names, copies = set(os.listdir(self.root)), {}
        for path, versions in _pairs(self.state.get("kept", {}), self.state.get("wanted", {})).items():
            copies[path] = [one for one in versions if name_of(COPY, path, one) in names]
        # A copy that a user deletes to make room is no reason to delete the original.
        gone = [
            path for path in base.keys() - files.keys() if self.state.get("first") or self._wrote(base[path])
        ]
        shards = {path: found for (path, _), found in self._inspected.items() if found}
        unfinished = sorted((writing & files.keys()) | (cut_short - inherited.keys()))
        opened = {path: path in cut_short for path in writing & files.keys()}
        return View(self.identity, files, inherited, gone, unfinished, shards, copies, opened)

    def listing(self) -> dict[str, Version]:
        """Regular files and links, but for logs, which stay with their host. It enters no link or mount."""
        files, mounts = {}, mounts_below(self.root)
        for top, folders, names in os.walk(self.root):
            folders[:] = [one for one in folders if Path(top, one) not in mounts and not one.startswith(OURS)]
            for name in (*names, *folders):
                path = os.path.relpath(os.path.join(top, name), self.root)
                is_ours = name.startswith(OURS)
                if (
                    not is_ours
                    and (is_numbered(path) or not is_log(path))
                    and (version := self._version(path))
                ):
                    files[path] = version
            if len(files) > MOST_FILES:
                cause = f"{self.root} holds over {MOST_FILES} files, too many to copy between hosts."
                raise refuse("checkpoint-too-many", cause, "Give deploy.checkpoint_path a folder of its own.")
        return files

    def _version(self, path: str) -> Version | None:
        try:
            found = os.lstat(self.root / path)
            link = os.readlink(self.root / path) if stat.S_ISLNK(found.st_mode) else ""
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not (link or stat.S_ISREG(found.st_mode)):
            return None
        stamp = Stamp(found.st_size, found.st_mtime_ns, found.st_mode & 0o777, self.identity, link)
        before: Version | None = self.state.get("base", {}).get(path)
        return before if before and Stamp.of(before)._replace(origin=self.identity) == stamp else str(stamp)

    def _wrote(self, version: Version) -> bool:
        return Stamp.of(version).origin == self.identity

    def _being_written(self) -> set[str]:
        """By any process that we may look into. Linux only."""
        found, prefix = set(), os.path.join(self.root, "")
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError), os.scandir(process / "fd") as handles:
                for handle in handles:
                    with contextlib.suppress(OSError):
                        target = os.readlink(handle)
                        if target.startswith(prefix) and os.lstat(handle).st_mode & stat.S_IWUSR:
                            found.add(target[len(prefix) :])
        return found

    def read(self, path: str, version: Version) -> Iterator[bytes]:
        """From our copy, else from the script's file. It raises before its end if that is another version."""
        stamp, copy = Stamp.of(version), self.root / name_of(COPY, path, version)
        changed, is_copy = Changed(errno.ESTALE, "It has changed", path), copy.exists()
        if not is_copy and self._version(path) != version:
            raise changed
        if stamp.link:
            return
        try:
            stream = (copy if is_copy else self._inside(path)).open("rb")
        except FileNotFoundError:
            raise changed from None
        with stream:
            for at in range(0, stamp.size, BLOCK):
                block, found = stream.read(min(BLOCK, stamp.size - at)), os.fstat(stream.fileno())
                if found.st_size != stamp.size or not (is_copy or found.st_mtime_ns == stamp.mtime):
                    raise changed
                yield block

    def write(self, name: str, blocks: Iterable[bytes]) -> Iterator[None]:
        """One of our files, whole or not at all. Yields after each block."""
        partial = self.root / f"{PARTIAL}{new_nonce()}"
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
                for count, block in enumerate(blocks, 1):
                    stream.write(block)
                    if count % SYNC_BLOCKS == 0:
                        os.fsync(stream.fileno())
                    yield
                stream.flush()
                os.fsync(stream.fileno())
            os.utime(partial, (0, 0))
            partial.replace(self.root / name)
        finally:
            partial.unlink(missing_ok=True)

    def require_space(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.root).free):
            cause = f"The disk of {self.root} has {gb(free)} free, and copies of checkpoints need {gb(size)}."
            raise refuse("checkpoint-no-room", cause, "Free some space, or have the script keep fewer.")

    def prune(self) -> None:
        """Delete those of our files that neither snapshot on record needs. What was set aside stays."""
        pairs = _pairs(self.state["kept"], self.state["wanted"])
        needed = {name_of(COPY, path, one) for path, versions in pairs.items() for one in versions}
        with self._turn:
            self.discard((COPY, NEW, PARTIAL), needed)

    def set_aside_if_damaged(self) -> bool:
        """A damaged record and its copies, which `prune` would take though a lost host's are among them."""
        if self.state or not (self.root / STATE).exists():
            return False
        mark = _aside_mark()
        for file in (*self.root.glob(f"{COPY}*"), self.root / STATE):
            file.rename(self.root / f"{mark}-{file.name}")
        return True

    def discard(self, kinds: tuple[str, ...], needed: Collection[str] = ()) -> None:
        for name in os.listdir(self.root):
            if name.startswith(kinds) and name not in needed:
                (self.root / name).unlink(missing_ok=True)

    def delete(self, files: Mapping[str, Version]) -> None:
        for path in (path for path, version in files.items() if self._version(path) == version):
            self._inside(path).unlink()
            self._remove_empty(path)

    def rename(self, folders: Mapping[str, str]) -> None:
        for path in self.listing():
            old, name = os.path.split(path)
            if old in folders and not os.path.lexists(target := self._inside(f"{folders[old]}/{name}")):
                target.parent.mkdir(parents=True, exist_ok=True)
                (self.root / path).rename(target)
                self._remove_empty(path)

    def place(self, files: Mapping[str, Version], unwanted: Collection[str]) -> list[str]:
        """Put the fetched files in place. Returns the paths that were set aside. Our own copies just go."""
        aside: list[str] = []
        mark = _aside_mark()
        for path in dict.fromkeys([*unwanted, *files]):
            if (version := self._version(path)) and not self._wrote(version):
                self._inside(path).unlink()
            elif os.path.lexists(self.root / path):
                self._inside(path).rename(self.root / f"{mark}-{len(aside)}-{quote(path, safe='')[-200:]}")
                aside.append(path)
            self._remove_empty(path)
        for path, version in files.items():
            stamp, target, new = (
                Stamp.of(version),
                self._inside(path),
                self.root / name_of(NEW, path, version),
            )
            if stamp.link:
                new.unlink()
                new.symlink_to(stamp.link)
            else:
                new.chmod(stamp.mode)
            os.utime(new, ns=(stamp.mtime, stamp.mtime), follow_symlinks=False)
            target.parent.mkdir(parents=True, exist_ok=True)
            new.rename(target)
        self._tidy_folders({self.root / parent for path in files for parent in Path(path).parents})
        self._remove_begun(self.root, mounts_below(self.root))
        return aside

    def _tidy_folders(self, folders: set[Path]) -> None:
        """Give each the time of its newest file, as scripts pick and delete checkpoints by it."""
        for folder in sorted(folders - {self.root}, reverse=True):
            latest = max(one.lstat().st_mtime_ns for one in folder.iterdir())
            with contextlib.suppress(PermissionError):
                os.utime(folder, ns=(latest, latest))

    def _remove_begun(self, folder: Path, mounts: Collection[Path]) -> None:
        """Remove the folders of checkpoints that have no file yet."""
        with contextlib.suppress(OSError):
            for one in list(folder.iterdir()):
                if one not in mounts and not one.is_symlink() and one.is_dir():
                    self._remove_begun(one, mounts)
            if is_numbered(f"{folder.relative_to(self.root)}/"):
                folder.rmdir()

    def _remove_empty(self, path: str) -> None:
        with contextlib.suppress(OSError):
            for parent in Path(path).parents:
                if is_numbered(f"{parent}/"):
                    (self.root / parent).rmdir()

    def _inside(self, path: str) -> Path:
        target = self.root / path
        if self.root not in target.parents or os.path.realpath(target.parent) != str(target.parent):
            raise OSError(errno.EPERM, "It lies behind a link, or outside the checkpoint folder", path)
        return target


def _aside_mark() -> str:
    return f"{ASIDE}{time.strftime('%Y%m%d-%H%M%S')}-{new_nonce()[:4]}"


def name_of(kind: str, path: str, version: Version) -> str:
    return kind + digest([path, version])


def _pairs(kept: Snapshot, wanted: Snapshot) -> dict[str, set[Version]]:
    return {path: {*kept.get(path, ()), *wanted.get(path, ())} for path in {*kept, *wanted}}


def _inspect(file: Path) -> list[str] | None:
    """None for a file that shows that it is cut short. For DCP's .metadata, the shards that it names."""
    with contextlib.suppress(OSError):
        if file.is_symlink():
            return []
        if file.name == METADATA:  # a pickle, which is searched and never loaded
            return sorted({name.decode() for name in re.findall(rb"__\d+_\d+\.distcp", file.read_bytes())})
        if file.name == "trainer_state.json":
            return None if read_json(file) is None else []
        with file.open("rb") as stream:  # what torch.save and numpy write is a zip archive
            if stream.read(4) == b"PK\3\4" and not zipfile.is_zipfile(stream):
                return None
    return []
