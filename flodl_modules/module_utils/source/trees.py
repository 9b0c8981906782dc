"""Compares and copies source trees by content, whatever their files' times say."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from pathlib import Path
from typing import Collection, Dict, Iterable, Iterator

from ..files import sha256_file
from ..probe.storage import is_direct, mounts_below

Listing = Dict[str, str]  # each path's fingerprint, a folder before what it holds
FOLDER = "folder"


def names(root: Path, under: str = "") -> Iterator[str]:
    """Every path below `root`, but for git's own. Links are not followed."""
    for entry in sorted(os.scandir(root / under), key=lambda entry: entry.name):
        if entry.name != ".git":
            yield under + entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from names(root, f"{under}{entry.name}/")


def fingerprint(path: Path) -> str | None:
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(mode):
        return f"link {os.readlink(path)}"
    if stat.S_ISREG(mode):
        return f"{'program' if mode & stat.S_IXUSR else 'file'} {sha256_file(path)}"
    return FOLDER if stat.S_ISDIR(mode) else "special"


def listing_of(root: Path) -> Listing:
    return {name: fingerprint(root / name) or "" for name in names(root)}


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def discard(root: Path, gone: Collection[str]) -> None:
    """Remove these paths. A folder that holds anything else stays, as does all behind a link or a mount."""
    real = root.resolve()
    mounts = mounts_below(real) if gone else []
    for name in sorted(gone, reverse=True):
        path = real / name
        if is_direct(real, path, mounts):
            with contextlib.suppress(OSError):
                path.rmdir() if is_folder(path) else path.unlink()


def copy_changed(source: Path, target: Path, listing: Listing) -> None:
    """What differs gets the present time and the rest is untouched, so make and cargo see just the change."""
    target.mkdir(exist_ok=True)
    for name, wanted in listing.items():
        path = target / name
        found = fingerprint(path)
        if found == wanted:
            continue
        if found == FOLDER and any(path.iterdir()):
            path.rename(f"{path}.displaced-{time.time_ns()}")
        elif found == FOLDER:
            path.rmdir()
        elif found:
            path.unlink()  # a program that has it open keeps the old content
        if wanted == FOLDER:
            path.mkdir()
        else:
            shutil.copy(source / name, path, follow_symlinks=False)


def flush(root: Path, files: Iterable[str], since: float) -> None:
    """Put on disk what was written since then, before a record says that it is whole."""
    for name in files:
        with contextlib.suppress(OSError):
            status = (root / name).lstat()
            if stat.S_ISREG(status.st_mode) and status.st_ctime >= since - 2:
                with (root / name).open("rb") as stream:
                    os.fsync(stream.fileno())
