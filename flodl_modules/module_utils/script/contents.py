"""Finds the code and configuration in a folder that also holds a program's outputs."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Collection, Iterable, Iterator

from ..base.files import sha256_file
from ..base.mounts import mounts_below

CODE = (".py", ".so", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
CONFIGURATION = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
TEXT = (".json", ".txt")  # as likely to be outputs as inputs
LARGEST = 1 << 20  # of a file that is not code
CROWDED = 256  # a folder with more entries and no module holds data
_INSTALLED = {"pyvenv.cfg", "conda-meta"}
_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*((?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*(?:\([^)]*|[^\n#]*))", re.M)


def sources_in(root: Path, skipped: Collection[Path], under: str = "") -> Iterator[str]:
    """Passes over hidden names, Python environments, folders of data and the `skipped` folders."""
    try:
        entries = {entry.name: entry for entry in os.scandir(root / under) if entry.name[0] != "."}
    except OSError:
        return
    crowded = len(entries) > CROWDED and not any(name.endswith(".py") for name in entries)
    if under and (crowded or entries.keys() & _INSTALLED):
        return
    for name, entry in entries.items():
        if Path(entry.path) in skipped or name in ("__pycache__", "site-packages", "node_modules"):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from sources_in(root, skipped, f"{under}{name}/")
        elif name.endswith(CODE + CONFIGURATION + TEXT):
            yield under + name


def imported_by(script: Path) -> list[str]:
    """The script, and the modules below its folder that an import statement of these may name."""
    root = script.parent.resolve()
    mounts = mounts_below(root)  # `data` is a word of most scripts' imports, and a mount there may hang
    modules: list[str] = []
    words, found = {"__init__"}, [script.name]
    while found:
        for module in found:
            with contextlib.suppress(OSError), (root / module).open("rb") as stream:
                for statement in _IMPORT.findall(stream.read(LARGEST)):
                    words.update(re.findall(r"\w+", statement.decode(errors="replace")))
        modules += found
        found = sorted(set(_named(root, words, "", mounts)) - set(modules))
    return modules


def _named(root: Path, words: set[str], under: str, mounts: Collection[Path]) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(root / under)):
            if entry.name.endswith(".py") and entry.name[:-3] in words and entry.is_file():
                yield under + entry.name
            elif (
                entry.name in words and Path(entry.path) not in mounts and entry.is_dir(follow_symlinks=False)
            ):
                yield from _named(root, words, f"{under}{entry.name}/", mounts)


def digests_of(root: Path, names: Iterable[str]) -> dict[str, str]:
    """Of those that can be read, but for large files that are not code."""
    found = {}
    for name in names:
        with contextlib.suppress(OSError):
            path = root / name
            if path.is_file() and (name.endswith(CODE) or path.stat().st_size <= LARGEST):
                found[name] = sha256_file(path)
    return found
