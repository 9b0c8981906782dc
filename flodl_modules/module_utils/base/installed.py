"""The record of what we create outside a host's own folder. Each entry is written before what it names.

All clusters and hosts that share a home share the record, so that the last to be purged can remove what the
first one made. Each entry is a file of its own, which needs no lock, not even over NFS.
"""

from __future__ import annotations

import os
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from .account import Account
from .files import digest, nearest_existing, remove, write_json
from .layout import FORMAT, TEXT_OR_NONE, Layout, has_shape, optional, read_stored
from .mounts import mount_of
from .site import Site

NAME = ".installed"
# The kinds of entry. libtorch/claims.py adds more for a libtorch folder's record.
SITE = "site"  # this cluster is on this host
TREE = "tree"  # a folder of weights
FOLDER = "folder"  # we made it, and it may go once it is empty
NEEDED = "needed"  # a folder that has to stay although it is empty
LENT = "lent"  # root's mount point, handed to the service's user
LINGER = "linger"
LIBTORCH = "libtorch"  # a folder with a record of its own
FAR_LINE = "far-line"
POINTER = "pointer"  # in a libtorch folder's record: a file that names the active variant
_ENTRY = dict.fromkeys(("kind", "name", "site", "machine"), str)
_FACTS = {
    **{kind: {"mount": str} for kind in (TREE, FOLDER, LIBTORCH)},
    LENT: {"mount": str, "group": int},
    SITE: optional(variant=str),
    FAR_LINE: {"host": str, "user": str, "port": (int, None), "key": str, "purpose": str},
    POINTER: {"before": TEXT_OR_NONE, "ours": [str]},
}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str  # for a place, its path with no link on the way
    site: str
    machine: str
    facts: Mapping[str, Any]

    @property
    def path(self) -> Path:
        return Path(self.name)


@dataclass(frozen=True)
class Record:
    """Use it as the user who runs the services."""

    folder: Path
    site: str

    @classmethod
    def of(cls, layout: Layout) -> Record:
        return cls(layout.root.parents[2] / NAME, f"{layout.root.parents[1].name}/{layout.root.name}")

    def file(self, entry: Entry) -> Path:
        return self.folder / f"{digest(entry.site)}-{entry.kind}-{digest(entry.name)}.json"

    def entries(self, kind: str = "*") -> list[Entry]:
        return self._read(f"*-{kind}-*.json")

    def own(self, kind: str = "*") -> list[Entry]:
        return self._read(f"{digest(self.site)}-{kind}-*.json")

    def _read(self, pattern: str) -> list[Entry]:
        return list(filter(None, map(self._entry_in, self._files(pattern))))

    def _files(self, pattern: str) -> list[Path]:
        try:
            return sorted(self.folder.glob(pattern))
        except FileNotFoundError:  # another host's purge has just removed the folder
            return []

    def _entry_in(self, file: Path) -> Entry | None:
        def is_whole(stored: Any) -> bool:
            entry = Entry(**stored["entry"])
            shape = {**_ENTRY, "facts": _FACTS.get(entry.kind, dict)}
            return has_shape(stored["entry"], shape) and self.file(entry) == file

        stored = read_stored(file, is_whole)
        return Entry(**stored["entry"]) if stored else None

    def damaged(self, kind: str = "*", *, own: bool = False) -> list[Path]:
        """The files that hold no entry. A name still has its kind, and digests of its site and name."""
        files = self._files(f"{digest(self.site) if own else '*'}-{kind}-*.json")
        return [file for file in files if self._entry_in(file) is None and file.exists()]

    def place(self, kind: str, path: Path, **facts: Any) -> Entry:
        real = Path(os.path.realpath(path.parent), path.name)
        return Entry(
            kind, str(real), self.site, socket.gethostname(), {"mount": mount_holding(real), **facts}
        )

    def note(self, kind: str, name: str = "", **facts: Any) -> None:
        entry = Entry(kind, name, self.site, socket.gethostname(), facts)
        stored = {"format": FORMAT, "entry": asdict(entry)}
        if read_stored(self.file(entry)) != stored:
            write_json(self.file(entry), stored)

    def drop(self, entry: Entry) -> None:
        remove(self.file(entry))

    def note_place(self, kind: str, path: Path, **facts: Any) -> None:
        entry = self.place(kind, path, **facts)
        self.note(kind, entry.name, **entry.facts)

    def note_folders(self, folders: Iterable[Path]) -> None:
        """The record may lie in them, so take `missing` before its first note."""
        for folder in folders:
            self.note_place(FOLDER, folder)


def mount_holding(path: Path) -> str:
    mount = mount_of(path.parent)
    return mount.point if mount else ""


def missing(*paths: Path) -> list[Path]:
    """The folders that making these would create."""
    found = []
    for path in paths:
        for folder in (path, *path.parents):
            try:
                os.lstat(folder)
            except FileNotFoundError:
                found.append(folder)
                continue
            except OSError:
                pass
            break
    return found


def ensure_folders(account: Account, paths: Sequence[str], *, check: bool) -> bool:
    """Only a missing folder is made and handed over. One that exists keeps its owner."""
    missing = [Path(path) for path in paths if not os.path.lexists(path)]
    for folder in [] if check else missing:
        # Hosts that share the disk may be making the same folder, so each has its own name for it.
        partial = folder.with_name(f".{folder.name}.{digest(socket.gethostname())}.partial")
        mask = os.umask(0o022)  # or a strict umask would lock the user out of the parents
        try:
            partial.mkdir(parents=True, exist_ok=True)
        finally:
            os.umask(mask)
        os.chown(partial, account.uid, account.gid, follow_symlinks=False)
        try:
            partial.rename(folder)
        except OSError:
            partial.rmdir()
            if not folder.is_dir():
                raise
    return bool(missing)


def begin(site: Site, closed: Sequence[str] = ()) -> bool:
    """Call it before the first write on a host. Returns whether root had to make any folder of `closed`."""
    record, home = Record.of(site.layout), site.layout.flodl_home
    made = site.do(lambda: list(map(str, missing(record.folder.parent, *map(Path, closed)))))
    changed = ensure_folders(site.account, closed, check=False)
    if os.geteuid() == 0 and not site.do(lambda: os.access(nearest_existing(home), os.W_OK)):
        ensure_folders(site.account, [str(home)], check=False)

    def note() -> None:
        record.note_folders(map(Path, made))
        record.note(SITE)

    site.do(note)
    return changed


def note_folder(site: Site, folder: Path) -> None:
    """A folder that is about to be made, if it is missing."""
    site.do(lambda: Record.of(site.layout).note_folders(missing(folder)))


def note_tree(site: Site, path: Path, **facts: Any) -> None:
    """A folder that we are about to fill."""
    note_folder(site, path.parent)
    site.do(lambda: Record.of(site.layout).note_place(TREE, path, **facts))
