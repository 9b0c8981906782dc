"""The folder that a script runs in: which of its files are the program, and which are its outputs."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Iterable, Iterator, Mapping

from ..base import owned
from ..base.account import service_account
from ..base.diffs import some
from ..base.files import digest, sha256_file, staged, write_json
from ..base.findings import refuse
from ..base.layout import FORMAT, read_stored
from ..base.mounts import mounts_below
from ..source import trees
from ..versions.pin import Pin, Version
from .record import STAMPS, Script, ScriptStore, script_file

CODE = (".py", ".so", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
CONFIGURATION = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
TEXT = (".json", ".txt")  # as likely to be outputs as inputs
LARGEST = 1 << 20  # of a file that is not code
MOST_ENTRIES = 256  # a folder with more entries and no module holds data
_INSTALLED = {"pyvenv.cfg", "conda-meta"}
_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*((?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*(?:\([^)]*|[^\n#]*))", re.M)


@dataclass(frozen=True)
class Workspace:
    """Where a version's script runs: our folder for `join.source`, the user's own for `join.bin`."""

    store: ScriptStore
    version: Version

    @property
    def _script(self) -> Script:
        return Script(**self.version.script)

    @property
    def root(self) -> Path:
        return self.store.run if self._script.tree else Path(self._script.path).parent

    @property
    def script(self) -> Path:
        script = self._script
        if not script.tree:
            return Path(script.path)
        cwd = self.store.trees / script.tree / script.cwd
        file = script_file(cwd, script.path)
        return self.root / script.cwd / (script.path if file == cwd / script.path else file.relative_to(cwd))

    @property
    def _note(self) -> Path:
        return self.store.root / "written.json"

    def files(self) -> dict[str, str]:
        """The digest of each file of the program, but for those that are as a run has left them."""
        note = read_stored(self._note, {"folder": str, "files": {str: str}}) or {}
        written = note.get("files", {}) if note.get("folder") == str(self.root) else {}
        return {name: sha for name, sha in self._on_disk().items() if written.get(name) != sha}

    def delivered(self) -> dict[str, str]:
        """The digests of the tree that a deploy has prepared. Empty for `join.bin`."""
        if not self._script.tree:
            return {}
        tree = self.store.trees / self._script.tree
        names = (name for name in owned.names(tree) if "__pycache__" not in name.split("/"))
        return digests_of(tree, (name for name in names if name != STAMPS))

    def note_outputs(self, began: Mapping[str, str]) -> None:
        """When a run has ended: what has appeared or changed since it `began` is its output, or an edit."""
        edits = {*self.edited(began), *([] if self._script.tree else imported_by(self.script))}
        written = {name: sha for name, sha in self._on_disk().items() if sha != began.get(name)}
        files = {name: sha for name, sha in written.items() if name not in edits}
        write_json(self._note, {"format": FORMAT, "folder": str(self.root), "files": files})

    def edited(self, began: Mapping[str, str]) -> list[str]:
        """The files that have changed since a run `began`, and that a program would not write."""
        kinds = CODE if self._script.tree else CODE + CONFIGURATION  # a user edits our folder by a deploy
        script = os.path.relpath(self.script, self.root)
        names = sorted(name for name in began if name.endswith(kinds) or name == script)
        found = digests_of(self.root, names)
        return [name for name in names if found.get(name) != began[name]]

    def pin(self, run: str, files: Mapping[str, str], environ: Mapping[str, str], recorded: str) -> Pin:
        """Record that a run has begun with these files. The user's folder may change, so they are copied."""
        copy = None if self._script.tree else f"copy-{digest(files)}"
        pin = Pin(run, self.version, files, copy, environ, recorded)
        pin.write(self.store.layout)  # first, so that no pruning takes the copy
        if copy:
            self._copy(files, self.store.trees / copy)
        return pin

    def script_of(self, pin: Pin) -> Path:
        """The script with which that run resumes: the usual one, or its copy once the code was edited."""
        edited = self.edited(pin.files)
        if not edited:
            return self.script
        copy = self.store.trees / str(pin.copy or self._script.tree)
        kept = digests_of(copy, edited)
        # Configuration is opened by a path that we cannot turn to the copy.
        if pin.copy and all(kept.get(name) == pin.files[name] for name in edited):
            edited = [name for name in edited if name.endswith(CONFIGURATION)]
        if edited:
            cause = f"{some(edited)} in {self.root} changed after the run began."
            fix = f"Restore it from {copy}, or begin a new run with `fdl-deploy up --force`."
            raise refuse("script-edited", cause, fix)
        return self._lay_out_copy(copy) / self.script.name

    def _on_disk(self) -> dict[str, str]:
        root, folder = self.root, os.path.relpath(self.script.parent, self.root)
        if self._script.tree:
            names = set(self.delivered())
        else:
            home = self.store.layout.flodl_home
            named = filter(None, [self.version.data_path, self.version.checkpoint_path])
            skipped = [*map(service_account(None).expand, named), home, home / "clusters", home / "cache"]
            real = root.resolve()
            names = set(sources_in(real, {*mounts_below(real), *map(Path.resolve, skipped)}))
        names.update(os.path.normpath(f"{folder}/{name}") for name in imported_by(self.script))
        return digests_of(root, names)

    def _copy(self, files: Mapping[str, str], target: Path) -> None:
        names = [name for name in files if not name.endswith(TEXT)]
        with owned.sealed(target, self.store.layout.saved) as partial:
            for name in names:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.root / name, partial / name)
            trees.flush(partial, names, 0)

    def _lay_out_copy(self, copy: Path) -> Path:
        """With a link to all else of the user's folder. The script may write beside itself, so it stays."""
        target = self.store.run / copy.name
        if not target.exists():
            with staged(target) as partial:
                shutil.copytree(
                    copy, partial, ignore=shutil.ignore_patterns(owned.RECORD), dirs_exist_ok=True
                )
                trees.flush(partial, owned.names(partial), 0)
        for folder in ("", *(name for name in owned.names(copy) if (copy / name).is_dir())):
            for path in (self.root / folder).glob("*"):
                link = target / folder / path.name
                if path.name != "__pycache__" and path.suffix != ".py" and not os.path.lexists(link):
                    link.symlink_to(path)
        return target


def sources_in(root: Path, skipped: Collection[Path], under: str = "") -> Iterator[str]:
    """Passes over hidden names, Python environments, folders of data and the `skipped` folders."""
    try:
        entries = {entry.name: entry for entry in os.scandir(root / under) if entry.name[0] != "."}
    except OSError:
        return
    is_data = len(entries) > MOST_ENTRIES and not any(name.endswith(".py") for name in entries)
    if under and (is_data or entries.keys() & _INSTALLED):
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
