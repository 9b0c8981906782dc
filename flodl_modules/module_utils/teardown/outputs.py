"""Empties a host's own folder of all but what its training programs have written."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Sequence

from ..files import remove
from ..layout import Layout, read_stored
from ..probe.storage import is_direct, mounts_below
from ..script.record import Shelf
from ..source import strays
from ..source.order import Folder
from ..source.trees import discard, fingerprint


def ours_in(layout: Layout) -> list[Path]:
    """All in the resolved folder, apart from mounts and the two folders that programs run in."""
    runs, mounts = run_folders(layout), mounts_below(layout.root)

    def within(folder: Path) -> list[Path]:
        found = []
        for path in (folder / name for name in sorted(os.listdir(folder))):
            leads_on = any(path in kept.parents for kept in (*runs, *mounts))
            if path not in mounts and (path.is_symlink() or path not in runs):
                found += within(path) if leads_on and path.is_dir() and not path.is_symlink() else [path]
        return found

    return within(layout.root) if layout.root.is_dir() else []


def run_folders(layout: Layout) -> list[Path]:
    return [Folder(layout.root / "source").run, Shelf(layout).run]


def clear(layout: Layout) -> None:
    build, shelf = Folder(layout.root / "source"), Shelf(layout)
    mounts = mounts_below(layout.root)
    if is_direct(layout.root, build.run / "any", mounts):
        _take_back(build.run, build.record("run"), [build.work], mounts)
        strays.save_from(build, [build.work, build.kept])
    if is_direct(layout.root, shelf.run / "any", mounts):
        _take_back(shelf.run, shelf.root / "placed.json", list(shelf.trees.glob("*")), mounts)
    for path in ours_in(layout):
        remove(path)
    runs = [
        str(folder.relative_to(layout.root)) for run in run_folders(layout) for folder in (run, run.parent)
    ]
    discard(layout.root, runs)


def _take_back(run: Path, note: Path, origins: Sequence[Path], mounts: Sequence[Path]) -> None:
    """Remove the sources that we laid out there, unless the program has written to them since."""
    record = read_stored(note) or {}
    links = record.get("linked", ())
    names = [*record.get("placed", ()), *record.get("files", ()), *links]
    ours = []
    for name in names:
        path = run / name
        if not is_direct(run, path, mounts):
            continue
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if (
                path.lstat().st_mtime_ns <= note.stat().st_mtime_ns
                or (name in links and path.is_symlink())
                or fingerprint(path) in ("folder", *(fingerprint(origin / name) for origin in origins))
            ):
                ours.append(name)
    for cache in {(run / name).with_name("__pycache__") for name in ours if name.endswith(".py")}:
        remove(cache)
    discard(run, ours)
