"""Saves what a program has written into `work/` or beside its binary, before we remove either.

A program gets there by a path that was compiled in, such as cargo's CARGO_MANIFEST_DIR, or by its own path.
"""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Iterator

from ..files import write_json
from ..layout import FORMAT, read_stored
from ..probe.storage import is_direct, mounts_below
from .order import Folder
from .trees import is_folder, names


@dataclass(frozen=True)
class Tree:
    """A folder that we fill. Its note lists our paths or, while a build adds to them, the strays."""

    folder: Folder
    root: Path

    @property
    def note(self) -> Path:
        return self.folder.record(f"made-{self.root.name}")

    def strays(self) -> list[str]:
        """The topmost paths that are not ours. A mount is neither entered nor named."""
        note = read_stored(self.note) or {}
        if not is_folder(self.root):
            return []
        real = self.root.resolve()
        mounts, ours = mounts_below(real), set(note.get("ours", ()))

        def within(name: str) -> Iterator[str]:
            path = real / name
            if path in mounts:
                return
            if name and name not in ours and not any(path in point.parents for point in mounts):
                yield name
            elif is_folder(path):
                for child in sorted(set(os.listdir(path)) - {".git"}):
                    yield from within(os.path.join(name, child))

        tops = [""] if "ours" in note else note.get("strays", ())
        there = (name for name in tops if not name or is_direct(real, real / name, mounts))
        return [found for name in there if os.path.lexists(real / name) for found in within(name)]

    def begin(self, binary: Path) -> None:
        """What appears from here on is the build's, unless it lies in a folder that the program made."""
        strays = [name for name in self.strays() if self.root / name not in (binary, *binary.parents)]
        write_json(self.note, {"format": FORMAT, "strays": strays})

    def end(self, sources: Collection[str] = ()) -> None:
        theirs = tuple(f"{name}/" for name in self.strays())
        ours = [name for name in names(self.root) if name in sources or not f"{name}/".startswith(theirs)]
        write_json(self.note, {"format": FORMAT, "ours": ours})

    def save(self) -> tuple[Path, list[Path]]:
        """Move the strays into the program's own folder. Returns where to, and the folders that have left."""
        target, folders = self.folder.run / f"saved-{self.root.name}-{time.time_ns()}", []
        for name in self.strays():
            path = self.root / name
            found = [path, *(path / below for below in names(path))] if is_folder(path) else [path]
            folders += [one for one in found if is_folder(one)]
            if not all(map(is_folder, found)):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target / name)
        return target, folders


def save_from(folder: Folder, going: Collection[Path]) -> None:
    """Call it before `work/` or `kept/` of a resolved folder is removed."""
    mounts = mounts_below(folder.root)
    roots = [folder.work] if folder.work in going else []
    if folder.kept in going and is_direct(folder.root, folder.kept / "any", mounts):
        roots += folder.kept.glob("*")
    for root in roots:
        if is_direct(folder.root, root, mounts):
            Tree(folder, root).save()
