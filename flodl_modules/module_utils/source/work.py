"""The folder in which the build command runs: which of its files are the build's, and which a program's.

A program gets there by a path that was compiled in, such as cargo's CARGO_MANIFEST_DIR, or through a link.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection

from ..base.files import write_json
from ..base.layout import FORMAT, read_stored
from ..base.mounts import is_direct, mounts_below
from ..base.owned import (
    BY_NAME,
    FOLDER,
    Listing,
    clear,
    fingerprint,
    is_as_written,
    is_folder,
    names,
    set_aside,
    take_back,
)
from ..base.processes import in_use, works_in
from .order import Folder
from .trees import NOTE, noted, update

_INTERMEDIATE = re.compile(
    r"(.*/)?(CMakeFiles|(debug|release)/(build|deps|incremental|\.fingerprint))/.*"
    r"|.*\.(o|d|a|rlib|rmeta|cmake)"
    r"|(.*/)?(CACHEDIR\.TAG|\.rustc_info\.json|\.cargo-lock|CMakeCache\.txt)"
)
# What compilers make. Of the files that appear while both a build and a job run, only these are the build's.
_COMPILED = re.compile(rf"{_INTERMEDIATE.pattern}|.*\.so")


def _note(folder: Folder) -> Path:
    return folder.record("made-work")


def written_in_work(folder: Folder) -> Listing:
    written, record = noted(_note(folder), folder.work), read_stored(_note(folder), NOTE) or {}
    if "strays" in record and is_folder(folder.work):  # the build was killed
        theirs = set(record["strays"])
        found = (name for name in names(folder.work) if _COMPILED.fullmatch(name) and name not in theirs)
        written.update({name: BY_NAME for name in found if not is_folder(folder.work / name)})
    return {**written, ".git": BY_NAME}


def products(folder: Folder) -> list[str]:
    """The files that builds have made and that a program may read: all but the compilers' own."""
    made = (name for name, known in written_in_work(folder).items() if known not in (FOLDER, BY_NAME))
    kept = (name for name in made if not _INTERMEDIATE.fullmatch(name))
    return [name for name in kept if (folder.work / name).is_file() and not (folder.work / name).is_symlink()]


@dataclass
class Work:
    """Records which files a build wrote: those changed from `begin` to `end`, unless a job may have."""

    folder: Folder
    binary: str  # relative to work/
    _ours: Listing = field(default_factory=dict)
    _strays: Collection[str] = ()
    _shared: bool = False

    def begin(self, origin: Path, code: Listing, last_sources: Collection[str] | None) -> None:
        """Put the sources in place: on top of the last build, or without `last_sources` on nothing."""
        work, saved, written = self.folder.work, self.folder.saved, written_in_work(self.folder)
        self._shared = self._job_runs()
        if last_sources is None:
            self._empty(written)
            written = {}
        real = work.resolve()
        mounts = [point for point in mounts_below(real) if point != real]
        for name, known in written.items():  # or the build would take it for its own, and may write over it
            path = real / name
            is_file = is_direct(real, path, mounts) and os.path.lexists(path) and not is_folder(path)
            if is_file and not is_as_written(path, known):
                set_aside(path, saved)
        binary = work / self.binary
        if self.binary not in code and not self.binary.startswith("../") and binary.is_file():
            # Or the last one would pass for this build's.
            binary.unlink() if self.binary in written else set_aside(binary, saved)
        found = list(names(work)) if work.is_dir() else []
        self._strays = {name for name in found if name not in written and name not in code}
        dropped = set(last_sources or ()) - set(code)
        record = {"format": FORMAT, "written": written, "next": code, "strays": sorted(self._strays)}
        write_json(_note(self.folder), record)
        replaced = {name: known for name, known in written.items() if name in code or name in dropped}
        update(origin, work, code, replaced, saved)
        self._ours = {**written, **code}

    def _empty(self, written: Listing) -> None:
        work = self.folder.work
        tops = take_back(work, written, check=True).others
        theirs = [top for top in tops if is_folder(top)]
        theirs += [top / name for top in theirs for name in names(top) if is_folder(top / name)]
        theirs += [top.parent for top in tops if self._shared]
        clear(work, self.folder.saved, written)
        for folder in theirs:  # a job that runs will write its next checkpoint there
            folder.mkdir(parents=True, exist_ok=True)

    def end(self, code: Listing) -> None:
        work, shared = self.folder.work, self._shared or self._job_runs()
        to_binary = tuple(f"{parent}/" for parent in Path(self.binary).parents)
        in_theirs = tuple(f"{name}/" for name in self._strays if f"{name}/" not in to_binary)
        written = {}
        for name in names(work):
            if is_folder(work / name):
                if name in code or not f"{name}/".startswith(in_theirs):
                    written[name] = FOLDER
                    git = f"{name}/.git"  # of a submodule, or of a project that the build has cloned
                    if os.path.isfile(work / git) or git in self._ours or name not in self._ours:
                        written.update({git: BY_NAME} if os.path.lexists(work / git) else {})
            elif name not in self._strays:
                made = name == self.binary or _COMPILED.fullmatch(name)
                if made or not (shared or (name not in code and name.startswith(in_theirs))):
                    written[name] = fingerprint(work / name) or ""
                elif name in self._ours:
                    written[name] = self._ours[name]
        write_json(_note(self.folder), {"format": FORMAT, "written": written})

    def _job_runs(self) -> bool:
        return in_use(self.folder.kept) or works_in(self.folder.run)
