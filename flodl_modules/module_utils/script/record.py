"""What a deploy has prepared of a script. An agent reads it for each new run.

A record is named by a digest of the file's settings, so an older release keeps its own.
"""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Collection, Mapping, Sequence

from ..base.files import digest, remove, write_json
from ..base.layout import FORMAT, UNREADABLE, Layout, has_shape, optional, read_stored
from ..base.owned import Listing, clear, listing_of
from ..install.release import JOIN, SCRIPT_ENVIRONMENTS
from ..system.gpus.gpu import Gpu
from ..system.torch_builds import best_build
from ..versions.good import spared
from ..versions.pin import SCRIPT_RECORD, Pin

STAMPS = ".flodl-stamps.json"  # in each tree
ORIGIN_DIGITS = 8  # those of a key that stand for the origin and requirements, which a build depends on


@dataclass(frozen=True)
class Script:
    path: str  # absolute for join.bin, else relative to `cwd`, or a module's name
    signature: str  # of its files and requirements; equal on hosts that run the same program
    requirements: Sequence[str]
    tree: str | None = None  # a fetched tree's folder, which never changes again
    cwd: str = "."
    args: Sequence[str] | None = (
        None  # those of `fdl-deploy run` or a run manifest, which replace the recipe's
    )
    commit: str | None = None

    def folders(self, root: Path) -> list[Path]:
        """Where its requirements may lie, given a tree's root or the folder of join.bin."""
        cwd = root / self.cwd
        return [script_file(cwd, self.path).parent, cwd, root] if self.tree else [root]


def script_file(cwd: Path, name: str) -> Path:
    """The file that source.bin names: by its path, or else as a module, such as `lab.train`."""
    module = cwd.joinpath(*name.split("."))
    is_module = all(map(str.isidentifier, name.split("."))) and not (cwd / name).is_file()
    files = (module / "__main__.py", module.with_name(f"{module.name}.py")) if is_module else ()
    return next((file for file in files if file.is_file()), cwd / name)


@dataclass(frozen=True)
class Record:
    script: Script
    environments: Mapping[str, str]  # by torch build: the name of ours, or the path of deploy.python

    @property
    def has_own_python(self) -> bool:
        return any(map(os.path.isabs, self.environments.values()))

    def build_for(self, gpus: Sequence[Gpu]) -> str | None:
        """A user's own torch may have any kernels, so only it can say what it drives."""
        if self.has_own_python:
            return next(iter(self.environments))
        return best_build(self.environments, [gpu.to_json() for gpu in gpus])


@dataclass(frozen=True)
class ScriptStore:
    layout: Layout

    @property
    def root(self) -> Path:
        return self.layout.root / "script"

    @property
    def trees(self) -> Path:
        return self.root / "trees"

    @property
    def run(self) -> Path:
        """Where a fetched script runs. What it writes there stays."""
        return self.root / "run"

    @property
    def mark(self) -> str:
        """Marks the processes of a fetch or a build, which outlive a deploy that is interrupted."""
        return digest(str(self.root))

    def file(self, key: str) -> Path:
        return self.root / "records" / f"{key}.json"

    def python(self, environment: str) -> Path:
        return (
            Path(environment) if os.path.isabs(environment) else self.layout.envs / environment / "bin/python"
        )

    def listing(self, tree: str) -> Listing:
        return {name: found for name, found in listing_of(self.trees / tree).items() if name != STAMPS}

    def read(self, key: str) -> Record | None:
        stored = read_stored(self.file(key), SCRIPT_RECORD)
        return Record(Script(**stored["script"]), stored["environments"]) if stored else None

    def write(self, key: str, record: Record) -> None:
        write_json(self.file(key), {"format": FORMAT, **asdict(record)}, 0o600)  # a URL may hold a token

    def prune(self, key: str) -> None:
        """Remove what no `key`, release, rollback or running job needs. The caller holds the lock."""
        files = self.layout.releases.glob("*/join.json")
        joins = (read_stored(file, optional(script=str)) or {} for file in files)
        for path in self.spare({key, *(join.get("script") for join in joins)}):
            remove(path) if path.parent.name == "records" else clear(path, self.layout.saved)

    def spare(self, keys: Collection[str | None]) -> list[Path]:
        """The records, trees and environments that neither these keys nor a running job need."""
        progress = self.layout.progress(JOIN)
        if progress == UNREADABLE or Pin.is_damaged(self.layout):  # a run may need any of them
            return []
        records = [record for record in (self.read(key) for key in keys if key) if record]
        needed = {name for record in records for name in (record.script.tree, *record.environments.values())}
        needed.update(progress.get("uses", ()))
        needed.update(spared(self.layout))
        folders = (*self.trees.glob("*"), *self.layout.envs.glob(f"{SCRIPT_ENVIRONMENTS}*"))
        files = [file for file in self.root.glob("records/*.json") if file.stem not in keys]
        files = [file for file in files if has_shape(read_stored(file), SCRIPT_RECORD)]  # a fetch has others
        return [*files, *(folder for folder in folders if folder.name not in needed)]
