"""The last good build: a binary that never changes again, and the folder that it runs in."""

from __future__ import annotations

import os
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

from ..base.files import digest, locked, remove, sha256_file, write_json
from ..base.layout import FORMAT, LOCK_WAIT, TEXT_OR_NONE, optional, read_stored
from ..base.ledger import stamp
from ..base.owned import FOLDER, LISTING, Listing, clear, fingerprint, is_folder, names, sealed, written_in
from ..base.processes import in_use
from .order import Folder
from .trees import flush, lay_out, link_to, noted, update
from .work import products

WAITING = ".flodl-sources"  # beside a binary that was built while a job ran
_STATE = {"cwd": str, "tree": str, "libtorch": str, "args": ([str], None)}
_BUILD = {
    **{"kept": str, "binary": str, "listing": str, "files": dict, **optional(stamps=dict)},
    "manifest": (optional(bin=str, cwd=str, build=str, args=[str], run=str), None),
    "state": {**_STATE, "run": TEXT_OR_NONE, "commit": TEXT_OR_NONE},
}


@dataclass(frozen=True)
class Build:
    binary: Path
    cwd: Path
    args: tuple[str, ...] | None  # the manifest's, which replace the recipe's; None without a manifest
    run: str | None  # the manifest's run id
    identity: str  # changes with the binary, args and run, and only then
    libtorch: str  # the identity of the libtorch that it was built against
    library_path: tuple[Path, ...]  # holds the libraries built with it: put it first on LD_LIBRARY_PATH

    def to_json(self) -> dict[str, Any]:
        paths = {"binary": str(self.binary), "cwd": str(self.cwd)}
        return {**vars(self), **paths, "library_path": [str(path) for path in self.library_path]}


def last_build(folder: Path) -> Build | None:
    """The last good build, if it is still whole. This neither fetches nor waits for a running build."""
    place = Folder(folder.absolute())
    return build_of(place, whole_record(place))


def ready_to_run(folder: Path, build: Build) -> None:
    """Call it before each job, when the last one has ended."""
    place = Folder(folder.absolute())
    lay_out_waiting(place, build.binary.relative_to(place.kept).parts[0])


def build_record(folder: Folder) -> dict[str, Any] | None:
    return read_stored(folder.record("build"), _BUILD)


def whole_record(folder: Folder) -> dict[str, Any] | None:
    record = build_record(folder)
    return record if record and is_whole(folder, record) else None


def is_whole(folder: Folder, record: Mapping[str, Any]) -> bool:
    """Whether the recorded build can still run. Only a file whose size or time has changed is read."""
    try:
        home, cwd = folder.kept / record["kept"], folder.run / record["state"]["cwd"]
        intact = all(
            stamp(home / name) == record.get("stamps", {}).get(name) or sha256_file(home / name) == sha256
            for name, sha256 in record["files"].items()
        )
        return intact and cwd.is_dir() and os.access(home / record["binary"], os.X_OK)
    except (OSError, KeyError):
        return False


def build_of(folder: Folder, record: Mapping[str, Any] | None) -> Build | None:
    if not record:
        return None
    state, home = record["state"], folder.kept / record["kept"]
    libraries = [name for name in record["files"] if name != record["binary"]]
    return Build(
        binary=home / record["binary"],
        cwd=folder.run / state["cwd"],
        args=None if state["args"] is None else tuple(state["args"]),
        run=state["run"],
        identity=digest([record["kept"], state["args"], state["run"]]),
        libtorch=state["libtorch"],
        library_path=tuple(dict.fromkeys((home / name).parent for name in libraries)),
    )


def keep(folder: Folder, binary: Path, libraries: Sequence[Path], sources: Listing) -> dict[str, Any]:
    """Copy the binary and the tree's own libraries that it loads, each to the same relative place.

    The program's folder gets the sources at once, unless a job runs there. They then wait beside the binary.
    """
    inside = folder.work in binary.parents
    main = str(binary.relative_to(folder.work)) if inside else binary.name
    files = {main: binary, **{str(path.relative_to(folder.work)): path for path in libraries}}
    name, started = secrets.token_hex(6), time.time()
    copied = {*sources, *(path for path in products(folder) if path not in files)}
    wanted, waits = _run_listing(folder, copied, name, files), has_job(folder)
    made = [path for path in wanted if path not in copied]
    with sealed(folder.kept / name, folder.saved) as partial:
        if waits:
            copies = {path: found for path, found in wanted.items() if path in copied or found == FOLDER}
            update(folder.work, partial / WAITING, copies, {}, folder.saved)
            flush(partial / WAITING, copies, started)
            write_json(partial / f"{WAITING}.json", {"format": FORMAT, "wanted": wanted, "made": made})
        for relative, path in files.items():
            (partial / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, partial / relative)
        # A program that looks beside itself finds what the build left there.
        for parent in {parent for relative in files for parent in Path(relative).parents}:
            for entry in (parent / child for child in os.listdir(folder.work / parent)):
                if entry.name != ".git" and not os.path.lexists(partial / entry):
                    (partial / entry).symlink_to(os.path.relpath(folder.run / entry, partial / parent))
        flush(partial, files, started)
        hashes = {relative: sha256_file(partial / relative) for relative in files}
        stamps = {relative: stamp(partial / relative) for relative in files}
    if not waits:
        _lay_out(folder, folder.work, wanted, made, name)
    return {"kept": name, "binary": main, "files": hashes, "stamps": stamps}


def _run_listing(folder: Folder, copied: Collection[str], kept: str, files: Collection[str]) -> Listing:
    """What the program's folder holds: a copy of each source and product, and a link to all else."""
    wanted = {name: found for name in copied if (found := fingerprint(folder.work / name))}
    for name in (name for name in names(folder.work) if name not in copied):
        path = (folder.kept / kept if name in files else folder.work) / name
        wanted[name] = FOLDER if is_folder(folder.work / name) else link_to(path, (folder.run / name).parent)
    return dict(sorted(wanted.items()))  # each folder before what it holds


def _lay_out(folder: Folder, source: Path, wanted: Listing, made: Collection[str], kept: str) -> None:
    with locked(folder.root / "run.lock", LOCK_WAIT):
        lay_out(source, folder.run, wanted, folder.record("run"), folder.saved, optional=set(made), kept=kept)


def has_job(folder: Folder) -> bool:
    return any(map(in_use, folder.kept.glob("*")))


def lay_out_waiting(folder: Folder, kept: str) -> None:
    """Between two jobs, give the program's folder the sources that have waited with this build."""
    waiting = read_stored(folder.kept / kept / f"{WAITING}.json", {"wanted": LISTING, "made": [str]})
    if waiting and (read_stored(folder.record("run")) or {}).get("kept") != kept:
        _lay_out(folder, folder.kept / kept / WAITING, waiting["wanted"], waiting["made"], kept)


def is_laid_out(folder: Folder, record: Mapping[str, Any]) -> bool:
    """Or will be, before its first job."""
    waits = (folder.kept / record["kept"] / f"{WAITING}.json").exists()
    return bool(waits or (read_stored(folder.record("run")) or {}).get("kept") == record["kept"])


def prune(folder: Folder, wanted: Sequence[str]) -> None:
    """A running job starts its ranks from its own binary, so that one stays however old it is."""
    for home in folder.kept.iterdir():
        if home.name not in wanted and not in_use(home):
            clear(home, folder.saved, written_beside_binary(folder, home))
            remove(folder.record(f"made-{home.name}"))


def written_beside_binary(folder: Folder, home: Path) -> Listing:
    """The first release listed these files in a note, and sealed no folder."""
    return {**noted(folder.record(f"made-{home.name}"), home), **written_in(home)}
