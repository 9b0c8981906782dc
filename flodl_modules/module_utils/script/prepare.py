"""A deploy's two steps for a script: read it and its requirements, then install it."""

from __future__ import annotations

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base.files import digest, locked, remove, sha256_file, write_json
from ..base.findings import Refusal, refuse
from ..base.layout import FORMAT, LOCK_WAIT, read_stored
from ..base.ledger import STAMPED, damage, take_stamps
from ..base.owned import Listing, listing_of, names, sealed
from ..source import trees
from ..source.fetch import (
    fetch,
    files_differ,
    remote_commit,
    require_cwd,
    require_fetchable,
    require_origin,
    tree_of,
)
from ..source.manifest import read_manifest, recipe_of
from ..source.order import Order
from ..source.shell import Shell, shown
from .archive import sent_listing, unpack
from .launcher import require_launcher
from .record import ORIGIN_DIGITS, STAMPS, Record, Script, ScriptStore, script_file
from .requirements import project_in, read_project, read_requirements
from .workspace import digests_of, imported_by

_COMPILE = "import sys; compile(open(sys.argv[1], 'rb').read(), sys.argv[1], 'exec')"


def is_python(script: Path) -> bool:
    """Anything else is a program, which torchrun starts as it is."""
    with script.open("rb") as stream:
        first = stream.readline(200)
    other = first.startswith(b"\x7fELF") or (first.startswith(b"#!") and b"python" not in first)
    return not (other and os.access(script, os.X_OK))


def given_script(path: Path, args: Sequence[str] | None = None) -> Script:
    if not (path.is_file() and os.access(path, os.R_OK)):
        cause = f"join.bin is {path}, and there is no script to read there."
        raise refuse("binary-missing", cause, "Put it there, or correct `bin`.", permanent=True)
    requirements = read_requirements(path.parent)
    modules = digests_of(path.parent, imported_by(path)[1:])
    return Script(str(path), digest([sha256_file(path), modules, requirements]), requirements, args=args)


@dataclass(frozen=True)
class Preparation:
    store: ScriptStore
    key: str
    origin: Order | Path  # join.source or join.bin
    env: Mapping[str, str]
    stall: float
    args: Sequence[str] | None = None  # of `fdl-deploy run`
    sent: str | None = None  # for a folder on the control node, the digest of its listing
    launcher: str | None = None  # the program of deploy.launcher

    def receive(self, archive: zipfile.ZipFile) -> None:
        assert isinstance(self.origin, Order)
        with locked(self.store.root / "lock", LOCK_WAIT):
            unpack(archive, self.origin.folder)

    def look(self, *, check: bool) -> Script | None:
        """The script as its origin has it. Check mode fetches nothing, and gives None where it would."""
        order = self.origin
        if isinstance(order, Path):
            return given_script(order, self.args)
        if self.sent:  # None until it has been received
            return self._describe(order, None)[0] if digest(sent_listing(order.folder)) == self.sent else None
        if check:
            return self._unchanged(order)
        require_fetchable(order)
        with locked(self.store.root / "lock", LOCK_WAIT):
            remove(order.folder.log)
            commit = fetch(order, Shell(self.stall, order.folder.log, self.store.mark))
            return self._describe(order, commit)[0]

    def preview(self) -> list[str]:
        """Refuses what shows without a fetch. Returns the requirements, where the origin is a folder."""
        order = self.origin
        tree = None if isinstance(order, Path) or self.sent else require_origin(order, Shell(self.stall))
        return _locate(order, tree)[1] if tree and isinstance(order, Order) else []

    def project(self, script: Script) -> dict[str, str] | None:
        """The pyproject.toml and uv.lock that its requirements stand for, if they do."""
        order = self.origin
        folder = project_in(*script.folders(order.parent if isinstance(order, Path) else tree_of(order)))
        return read_project(folder) if folder else None

    def _unchanged(self, order: Order) -> Script | None:
        record, shell = self.store.read(self.key), Shell(self.stall)
        if record is None or not tree_of(order).is_dir():
            return None
        commit = remote_commit(order, shell) if order.origin.ref else None
        if commit != record.script.commit or (commit is None and files_differ(order, shell)):
            return None
        return self._describe(order, commit)[0]

    def _describe(self, order: Order, commit: str | None) -> tuple[Script, Listing, str]:
        tree = tree_of(order)
        recipe, requirements = _locate(order, tree)
        listing = {
            name: kind for name, kind in listing_of(tree).items() if "__pycache__" not in name.split("/")
        }
        signature = digest([listing, recipe])
        folder = digest([signature, self.key[:ORIGIN_DIGITS], recipe["build"] and order.env_digest])
        args = recipe["args"] if self.args is None else self.args
        script = Script(recipe["bin"], signature, requirements, folder, recipe["cwd"], args, commit)
        return script, listing, recipe["build"]

    def is_in_place(self, record: Record) -> bool:
        tree = record.script.tree
        return self.store.read(self.key) == record and (tree is None or _is_whole(self.store.trees / tree))

    def stage(self, record: Record) -> None:
        """All of `install` that may be refused. No agent takes the script up yet."""
        with locked(self.store.root / "lock", LOCK_WAIT):
            self._stage(record)

    def _stage(self, record: Record) -> None:
        script, order = record.script, self.origin
        python = self.store.python(next(iter(record.environments.values())))
        if isinstance(order, Path):
            self._check_syntax(python, order)
        elif not _is_whole(self.store.trees / str(script.tree)):
            self._write_tree(order, script, python)
        if self.launcher:
            cwd = (
                order.parent if isinstance(order, Path) else self.store.trees / str(script.tree) / script.cwd
            )
            require_launcher(self.launcher, python, cwd, {**os.environ, **self.env})

    def install(self, record: Record) -> None:
        with locked(self.store.root / "lock", LOCK_WAIT):
            self._stage(record)
            self.store.write(self.key, record)
            with self.store.layout.lock():
                self.store.prune(self.key)

    def _write_tree(self, order: Order, script: Script, python: Path) -> None:
        found, listing, build = self._describe(order, script.commit)
        if found != script:
            raise refuse(
                "busy", "Another deploy has fetched another source meanwhile.", "Run this one again."
            )
        with sealed(self.store.trees / str(script.tree), self.store.layout.saved) as partial:
            trees.copy_tree(tree_of(order), partial, listing)
            cwd = partial / script.cwd
            if build:
                env = order.fetch_env()
                env["PATH"] = f"{python.parent}:{env['PATH']}"
                shell = Shell(self.stall, order.folder.log, self.store.mark)
                status, lines = shell.run("The build", ["/bin/sh", "-c", build], env, cwd)
                if status:
                    cause = f"source.build ended with status {status}."
                    raise refuse("build-failed", cause, "See its log.", log=shown(lines))
            if not (file := script_file(cwd, script.path)).is_file():
                raise _no_script(script.path)
            self._check_syntax(python, file)
            write_json(partial / STAMPS, {"format": FORMAT, "stamps": take_stamps(partial)})
            trees.flush(partial, names(partial), 0)

    def _check_syntax(self, python: Path, script: Path) -> None:
        if is_python(script) and (
            not self.launcher or script.suffix == ".py"
        ):  # a launcher may take any file
            command = [str(python), "-I", "-S", "-B", "-c", _COMPILE, str(script)]
            status, lines = Shell(self.stall).ask("Python", command, {**os.environ, **self.env})
            if status:
                cause = f"The environment's Python cannot compile {script.name}."
                raise refuse("bad-script", cause, "Correct the script.", permanent=True, log=shown(lines[2:]))


def _locate(order: Order, tree: Path) -> tuple[dict[str, Any], list[str]]:
    """The recipe and the requirements of the script in this tree."""
    recipe = recipe_of(order.source, read_manifest(tree, order.yaml_zip))
    cwd = require_cwd(tree, recipe["cwd"])
    file = script_file(cwd, recipe["bin"])
    if not recipe["build"] and not file.is_file():
        raise _no_script(recipe["bin"])
    return recipe, read_requirements(file.parent, cwd, tree)


def _is_whole(tree: Path) -> bool:
    record = read_stored(tree / STAMPS, STAMPED)
    return record is not None and not damage(tree, record["stamps"])


def _no_script(path: str) -> Refusal:
    cause = f"source.bin is {path}, and the fetched tree has no such file or module."
    return refuse("artifact-missing", cause, "Give the script's path relative to cwd.", permanent=True)
