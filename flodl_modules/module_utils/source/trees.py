"""Copies source trees by content, whatever their files' times say, and around what a program has written."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Mapping

from ..base.files import remove, write_json
from ..base.layout import FORMAT, optional, read_stored
from ..base.mounts import is_direct, mounts_below
from ..base.owned import (
    FOLDER,
    LISTING,
    PARTIAL,
    Listing,
    fingerprint,
    is_as_written,
    is_folder,
    set_aside,
    untouched_since,
)

_LINK = "link "
_UNDIGESTED = ("files", "placed", "linked", "ours")  # the lists of names in the first release's notes
NOTE = optional(written=LISTING, next=LISTING, strays=[str], **{key: [str] for key in _UNDIGESTED})


def noted(note: Path, root: Path) -> Listing:
    """What a note says that we wrote in `root`, a change that was interrupted included."""
    record = read_stored(note, NOTE) or {}
    written = record.get("written")
    if written is None:
        lists = [record[key] for key in _UNDIGESTED if key in record]
        untouched = untouched_since(note) if lists else ""
        written = {name: untouched for listed in lists for name in listed}
    begun = record.get("next", {})
    return {**written, **{name: new for name, new in begun.items() if is_as_written(root / name, new)}}


def lay_out(
    source: Path,
    target: Path,
    wanted: Listing,
    note: Path,
    saved: Path,
    *,
    optional: Collection[str] = (),
    **facts: Any,
) -> None:
    """Bring the folder that a program runs in to `wanted`. The note gets `facts` once that is done.

    A file that the program wrote keeps its place, unless the source has a new one of that name, or code.
    It is then set aside. A name in `optional` is placed only where it is free.
    """
    before, started = noted(note, target), time.time()

    def may_stay(name: str) -> bool:
        is_code = wanted[name].startswith("program ") or name.endswith((".py", ".so"))
        return name in optional or (before.get(name) == wanted[name] != FOLDER and not is_code)

    changes = {name: new for name, new in wanted.items() if before.get(name) != new}
    write_json(note, {"format": FORMAT, "written": before, "next": changes})
    update(source, target, wanted, before, saved, may_stay)
    flush(target, wanted, started)
    write_json(note, {"format": FORMAT, "written": wanted, **facts})


def update(
    source: Path,
    target: Path,
    wanted: Mapping[str, str],
    before: Mapping[str, str],
    saved: Path,
    may_stay: Callable[[str], bool] = lambda name: False,
) -> None:
    """What differs gets the present time and the rest is untouched, so make and cargo see just the change.

    `before` is what we wrote there. Any other file that is in the way is set aside, unless it `may_stay`.
    """
    target.mkdir(exist_ok=True)
    target = target.resolve()
    mounts = [point for point in mounts_below(target) if point != target]
    for name in sorted(before, reverse=True):
        path = target / name
        if name not in wanted and is_direct(target, path, mounts):
            if is_folder(path):
                with contextlib.suppress(OSError):
                    path.rmdir()
            elif is_as_written(path, before[name]):
                path.unlink(missing_ok=True)
    for name, new in wanted.items():
        path = target / name
        if not (is_direct(target, path, mounts) and path.parent.is_dir()) or _is_already(path, new):
            continue
        if is_folder(path):
            with contextlib.suppress(OSError):
                path.rmdir()
        is_ours = not is_folder(path) and any(is_as_written(path, one) for one in (before.get(name), new))
        if os.path.lexists(path) and not is_ours:
            if may_stay(name):
                continue
            set_aside(path, saved)
        _place(source / name, path, new)


def _is_already(path: Path, wanted: str) -> bool:
    try:
        return fingerprint(path) == wanted
    except PermissionError:
        return False


def _place(source: Path, path: Path, wanted: str) -> None:
    """A program that has the old file open keeps its content."""
    if wanted == FOLDER:
        remove(path)
        path.mkdir()
        return
    partial = path.with_name(PARTIAL)
    remove(partial)
    if wanted.startswith(_LINK):
        partial.symlink_to(wanted[len(_LINK) :])
    else:
        shutil.copy(source, partial, follow_symlinks=False)
    partial.replace(path)


def link_to(path: Path, folder: Path) -> str:
    """The fingerprint of a relative link in `folder`."""
    return _LINK + os.path.relpath(path, folder)


def copy_tree(source: Path, target: Path, listing: Listing) -> None:
    """Fill a new folder."""
    for name, wanted in listing.items():
        _place(source / name, target / name, wanted)


def flush(root: Path, files: Iterable[str], since: float) -> None:
    """Put on disk what was written since then, before a record says that it is whole."""
    for name in files:
        with contextlib.suppress(OSError):
            status = (root / name).lstat()
            if stat.S_ISREG(status.st_mode) and status.st_ctime >= since - 2:
                with (root / name).open("rb") as stream:
                    os.fsync(stream.fileno())
