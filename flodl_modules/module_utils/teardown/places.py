"""Removes the places that a record names, where they still are what they were."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from pathlib import Path
from typing import Collection, Sequence

from ..base.account import Account
from ..base.files import remove
from ..base.findings import Refusal
from ..base.installed import (
    FAR_LINE,
    FOLDER,
    LENT,
    LIBTORCH,
    NEEDED,
    SITE,
    TREE,
    Entry,
    Record,
    mount_holding,
)
from ..base.isolate import Overdue, isolated
from ..base.mounts import STALE, hung, mounts_below, stale
from ..data.mount import is_running, unit_suffix

TIMEOUT = 10.0
IRREPLACEABLE = (SITE, TREE, LIBTORCH, FAR_LINE)  # the kinds of entry whose damage must not go unseen


def resolved(folder: Path) -> Path:
    """Refuses a folder whose file system does not answer."""

    def ask() -> str:
        for place in (folder, *folder.parents):
            try:
                os.statvfs(place)  # reaches the server, where stat may not
                break
            except OSError as error:
                if error.errno in STALE:
                    raise Refusal([stale(folder, "The folder", error, Path("/"))]) from None
        return os.path.realpath(folder)

    try:
        return Path(isolated(ask, timeout=TIMEOUT))
    except Overdue:
        raise Refusal([hung(folder, "The folder", TIMEOUT)]) from None


def is_as_noted(entry: Entry) -> bool:
    """Whether no link and no other mount lies on the way to it now. A mount that is new is not asked."""
    path, noted = entry.path, entry.facts["mount"]
    if Path(noted) in Path(mount_holding(path)).parents:
        return False
    return resolved(path.parent) == path.parent and mount_holding(path) == noted  # an automount is back now


def sign_off(record: Record, known: Sequence[Entry], *, first: Sequence[Path] = ()) -> list[Entry]:
    """Remove the empty folders of all who have left, and the record with the last of them.

    `known` are its entries from before this host left: a host that leaves at the same time may take the
    record away. Returns what is left for root to do.
    """
    now = record.entries()
    staying = {entry.site for entry in now if entry.kind == SITE}
    shared = mount_holding(Path(os.path.realpath(record.folder)))

    def is_here(entry: Entry) -> bool:
        ours = entry.site == record.site or entry.machine == socket.gethostname()
        return ours or entry.facts.get("mount") == shared

    needed = [entry.path for entry in now if entry.kind == NEEDED and is_here(entry)]
    every = {record.file(one): one for one in (*known, *now) if one.kind in (FOLDER, LENT)}.values()
    due = [one for one in every if one.site not in staying and is_here(one)]
    due.sort(key=lambda entry: entry.name, reverse=True)
    around = [entry for entry in due if entry.path in record.folder.parents]
    for folder in first:
        _rmdir(folder)
    denied = _sweep(record, [entry for entry in due if entry not in around], needed)
    if any(entry.kind in (SITE, TREE) for entry in now) or any(map(record.damaged, IRREPLACEABLE)):
        return denied
    remove(record.folder)
    return denied + _sweep(record, around, needed)


def _sweep(record: Record, folders: Sequence[Entry], needed: Collection[Path]) -> list[Entry]:
    denied = []
    for entry in folders:
        with contextlib.suppress(Refusal):  # an empty folder is not worth failing for
            if _is_needed(entry, needed) or not is_as_noted(entry):
                continue
            error = errno.EPERM if entry.kind == LENT else _rmdir(entry.path)
            if error in (errno.EACCES, errno.EPERM):
                denied.append(entry)
            elif error in (0, errno.ENOENT):
                record.drop(entry)
    return denied


def _is_needed(entry: Entry, needed: Collection[Path]) -> bool:
    """A keeper of a cluster with another home may be about to mount there."""
    if entry.path in needed or entry.path in mounts_below(entry.path):
        return True
    return bool(entry.facts.get("point")) and is_running(f"flodl-*-{unit_suffix(entry.path)}.service")


def _rmdir(folder: Path) -> int:
    try:
        folder.rmdir()
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def finish_as_root(account: Account, denied: Sequence[Entry]) -> None:
    """The user writes the record, so root touches only that user's empty folders, and what held them."""
    gone: list[Path] = []
    for entry in denied:
        path = entry.path
        with contextlib.suppress(OSError):
            if os.path.realpath(path) != str(path):
                continue
            theirs = path.stat().st_uid == account.uid
            if entry.kind == LENT and theirs and _only_root_writes(path.parents) and not os.listdir(path):
                os.chown(path, 0, entry.facts["group"], follow_symlinks=False)
            elif entry.kind == FOLDER and (theirs or any(path == one.parent for one in gone)):
                path.rmdir()
                gone.append(path)


def _only_root_writes(folders: Sequence[Path]) -> bool:
    return all(status.st_uid == 0 and not status.st_mode & 0o002 for status in map(os.stat, folders))
