"""The folder that a script runs in: which of its files are the program, and which a run has written."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from ..base.account import service_account
from ..base.diffs import some
from ..base.files import digest, staged, write_json
from ..base.findings import refuse
from ..base.layout import FORMAT, read_stored
from ..base.mounts import mounts_below
from ..base.owned import RECORD, sealed
from ..source import trees
from ..versions.pin import Pin, Version
from .contents import CODE, CONFIGURATION, TEXT, digests_of, imported_by, sources_in
from .record import STAMPS, Script, ScriptStore


@dataclass(frozen=True)
class Workspace:
    """That of `join.source` is ours, and we know what we delivered. That of `join.bin` is the user's."""

    shelf: ScriptStore
    version: Version

    @property
    def _script(self) -> Script:
        return Script(**self.version.script)

    @property
    def root(self) -> Path:
        return self.shelf.run if self._script.tree else Path(self._script.path).parent

    @property
    def script(self) -> Path:
        script = self._script
        return self.root / script.cwd / (script.path if script.tree else Path(script.path).name)

    @property
    def _note(self) -> Path:
        return self.shelf.root / "written.json"

    def files(self) -> dict[str, str]:
        """The digest of each file of the program, but for those that are as a run has left them."""
        note = read_stored(self._note) or {}
        written = note.get("files", {}) if note.get("folder") == str(self.root) else {}
        return {name: sha for name, sha in self._on_disk().items() if written.get(name) != sha}

    def delivered(self) -> dict[str, str]:
        """The digests of the tree that a deploy has prepared. Empty for `join.bin`."""
        if not self._script.tree:
            return {}
        tree = self.shelf.trees / self._script.tree
        names = (
            name for name in trees.names(tree) if name != STAMPS and "__pycache__" not in name.split("/")
        )
        return digests_of(tree, names)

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
        pin.write(self.shelf.layout)  # first, so that no pruning takes the copy
        if copy:
            self._copy(files, self.shelf.trees / copy)
        return pin

    def script_of(self, pin: Pin) -> Path:
        """The script with which that run resumes: the usual one, or its copy once the code was edited."""
        edited = self.edited(pin.files)
        if not edited:
            return self.script
        copy = self.shelf.trees / str(pin.copy or self._script.tree)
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
            home = self.shelf.layout.flodl_home
            named = filter(None, [self.version.data_path, self.version.checkpoint_path])
            skipped = [*map(service_account(None).expand, named), home, home / "clusters", home / "cache"]
            names = set(
                sources_in(root.resolve(), {*mounts_below(root.resolve()), *map(Path.resolve, skipped)})
            )
        names.update(os.path.normpath(f"{folder}/{name}") for name in imported_by(self.script))
        return digests_of(root, names)

    def _copy(self, files: Mapping[str, str], target: Path) -> None:
        names = [name for name in files if not name.endswith(TEXT)]
        with sealed(target, self.shelf.layout.saved) as partial:
            for name in names:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.root / name, partial / name)
            trees.flush(partial, names, 0)

    def _lay_out_copy(self, copy: Path) -> Path:
        """With a link to all else of the user's folder. The script may write beside itself, so it stays."""
        target = self.shelf.run / copy.name
        if not target.exists():
            with staged(target) as partial:
                shutil.copytree(copy, partial, ignore=shutil.ignore_patterns(RECORD), dirs_exist_ok=True)
                trees.flush(partial, trees.names(partial), 0)
        for folder in ("", *(name for name in trees.names(copy) if (copy / name).is_dir())):
            for path in (self.root / folder).glob("*"):
                link = target / folder / path.name
                if path.name != "__pycache__" and path.suffix != ".py" and not os.path.lexists(link):
                    link.symlink_to(path)
        return target
