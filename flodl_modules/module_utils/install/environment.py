"""Builds the runtime's Python environment with uv. The host needs no pip, compiler or internet."""

from __future__ import annotations

import os
import sys
import tarfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base import commands
from ..base.files import canonical, free_bytes, remove, write_atomically
from ..base.findings import Refusal, refuse
from ..base.layout import FORMAT, TEXT_OR_NONE, Layout, read_stored
from ..base.ledger import STAMPED, damage, take_stamps
from ..base.owned import sealed
from ..system.python import describe_python

MARKER = "flodl-env.json"
_MARKER = {**STAMPED, "python": str, "standalone": TEXT_OR_NONE}


@dataclass(frozen=True)
class Recipe:
    name: str
    requirements: Sequence[str]
    imports: Sequence[str]  # must load before the environment counts as built
    wheels: Mapping[str, str]  # file name -> SHA-256, which is its name in `incoming`; uv's is among them
    torch: Sequence[str] = ()  # requirements for torch, best first
    python: str | None = None  # the SHA-256 of a standalone Python's archive; None: the host's own
    constraints: Sequence[str] = ()  # lines of a constraints file, which may have hashes
    gpus: Sequence[Mapping[str, Any]] = ()  # those that its torch must prove to drive
    index: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)


def environment_faults(folder: Path) -> list[str]:
    """What keeps it from being whole, or on the interpreter that it was built for, as after an upgrade."""
    marker, python = read_stored(folder / MARKER, _MARKER), folder / "bin" / "python"
    if marker is None:
        return [f"{MARKER} is missing"]
    if not python.exists() or os.path.realpath(python) != marker["python"]:
        return ["its Python is missing or was replaced"]
    if other := _other_torch(folder):
        return [f"it holds {other}"]
    standalone = _python_faults(Path(marker["standalone"])) if marker["standalone"] else []
    return damage(folder, marker["stamps"]) + [f"its Python's {fault}" for fault in standalone]


def _other_torch(folder: Path) -> str | None:
    """The first release could put any build of torch into an environment that is named for cu130."""
    notes = folder.glob("lib/python*/site-packages/torch-*+*.dist-info") if "cu130-" in folder.name else ()
    return next((note.stem for note in notes if "+cu" not in note.name), None)


def is_built(folder: Path) -> bool:
    return not environment_faults(folder)


def _python_faults(home: Path) -> list[str]:
    marker = read_stored(home / MARKER, STAMPED)
    return damage(home, marker["stamps"]) if marker else [f"{MARKER} is missing"]


def _mark(folder: Path, **facts: str | None) -> None:
    write_atomically(folder / MARKER, canonical({"format": FORMAT, "stamps": take_stamps(folder), **facts}))


def ensure_environment(layout: Layout, recipe: Recipe, *, stall: float, check: bool) -> bool:
    target = layout.envs / recipe.name
    if is_built(target):
        return False
    if check:
        return True
    with layout.lock():
        if not is_built(target):
            work = layout.root / "build"
            remove(work)
            work.mkdir()
            try:
                with sealed(target, layout.saved) as partial:
                    _Build(layout, recipe, work, stall).fill(partial)
            finally:
                remove(work)
        for blob in filter(None, (*recipe.wheels.values(), recipe.python)):
            remove(layout.incoming / blob)
    return True


@dataclass(frozen=True)
class _Build:
    layout: Layout
    recipe: Recipe
    work: Path
    stall: float

    def fill(self, folder: Path) -> None:
        for name, blob in self.recipe.wheels.items():
            (self.work / name).symlink_to(self.layout.incoming / blob)
        uv = [self._unpack_uv(), "--no-config", "--no-cache", "--color=never"]
        python = str(folder / "bin" / "python")
        options = ["--relocatable", "--no-project", "--no-python-downloads"]
        self._run([*uv, "venv", *options, "--python", self._python(), str(folder)])
        install = [*uv, "pip", "install", "--python", python, *self._sources(), *self.recipe.requirements]
        if self.recipe.constraints:
            write_atomically(self.work / "constraints.txt", "\n".join(self.recipe.constraints))
            install.append("--constraints=constraints.txt")
        *preferred, last = [[torch] for torch in self.recipe.torch] or [[]]
        if not any(self._try_install(install + torch) for torch in preferred):
            self._run(install + last)
        self._run([python, "-I", "-c", "import " + ", ".join(self.recipe.imports)])
        if self.recipe.gpus:
            describe_python(Path(python), self.recipe.gpus, self.recipe.env, self.stall)
        standalone = self.recipe.python and str(self._standalone)
        _mark(folder, python=os.path.realpath(python), standalone=standalone)

    def _try_install(self, install: list[str]) -> bool:
        try:
            self._run(install)
        except Refusal as refusal:
            if "No solution found" not in refusal.log:
                raise
            return False
        return True

    def _sources(self) -> list[str]:
        if not self.recipe.index:
            return ["--offline", "--no-index", "--find-links", "."]
        return ["--index-strategy", "unsafe-best-match"]

    def _unpack_uv(self) -> str:
        with zipfile.ZipFile(next(self.work.glob("uv-*.whl"))) as wheel:
            member = next(name for name in wheel.namelist() if name.endswith("/scripts/uv"))
            program = wheel.extract(member, self.work)
        os.chmod(program, 0o755)
        return program

    @property
    def _standalone(self) -> Path:
        return self.layout.pythons / str(self.recipe.python)[:16]

    def _python(self) -> str:
        if self.recipe.python is None:
            # Not a virtual environment's link, which may be gone tomorrow.
            return os.path.realpath(sys.executable)
        home = self._standalone
        if _python_faults(home):
            packed = self.layout.incoming / self.recipe.python
            with sealed(home, self.layout.saved) as partial, tarfile.open(packed) as archive:
                archive.extraction_filter = getattr(tarfile, "tar_filter", None)
                archive.extractall(partial)
                _mark(partial)
        return str(home / "bin" / "python3")

    def _run(self, command: list[str]) -> None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "PYTHON"))}
        env.update(self.recipe.env, TMPDIR=str(self.work))
        if self.recipe.index:  # not on the command line, as a URL may hold a password
            first, *others = self.recipe.index
            env.update(UV_DEFAULT_INDEX=first, UV_INDEX=" ".join(others), UV_SYSTEM_CERTS="1")
        ended = commands.run(
            command, stall=self.stall, env=env, cwd=self.work, pulse=lambda: free_bytes(self.work)
        )
        if ended.ok:
            return
        if "No space left" in ended.output or "quota exceeded" in ended.output:
            cause = f"The disk of {self.layout.root} filled up while the environment was built."
            raise refuse("disk-full", cause, "Free some space, or move deploy.home.", log=ended.output)
        cause = f"Building the runtime's environment failed with status {ended.status}."
        fix = "See the log. The folder must allow programs to run, and deploy.index must hold every package."
        raise refuse("environment-failed", cause, fix, log=ended.output)
