"""The last good build: a binary that never changes again, and the folder that it runs in."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..files import digest, remove, sha256_file, staged, write_json
from ..layout import FORMAT, read_stored
from ..stamps import stamp
from .order import Folder
from .processes import in_use
from .strays import Tree
from .trees import Listing, copy_changed, discard, fingerprint, flush, is_folder, names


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


def whole_record(folder: Folder) -> dict[str, Any] | None:
    record = read_stored(folder.record("build"))
    try:
        if not record or not (folder.run / record["state"]["cwd"]).is_dir():
            return None
        home = folder.kept / record["kept"]
        intact = all(  # only a file whose size or time has changed is read
            stamp(home / name) == record.get("stamps", {}).get(name) or sha256_file(home / name) == sha256
            for name, sha256 in record["files"].items()
        )
        return record if intact and os.access(home / record["binary"], os.X_OK) else None
    except (OSError, KeyError):
        return None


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


def keep(folder: Folder, binary: Path, libraries: Sequence[Path]) -> dict[str, Any]:
    """Copy the binary and the tree's own libraries that it loads, each to the same relative place."""
    inside = folder.work in binary.parents
    main = str(binary.relative_to(folder.work)) if inside else binary.name
    files = {main: binary, **{str(path.relative_to(folder.work)): path for path in libraries}}
    name, started = secrets.token_hex(6), time.time()
    with staged(folder.kept / name) as partial:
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
    Tree(folder, folder.kept / name).end()
    return {"kept": name, "binary": main, "files": hashes, "stamps": stamps}


def lay_out_run(folder: Folder, sources: Listing, kept: Mapping[str, Any]) -> None:
    """Give the program's folder a copy of each source file, and a link to each file that the build made."""
    before, started = read_stored(folder.record("run")) or {}, time.time()
    made = [name for name in names(folder.work) if name not in sources]
    links = {name: folder.work / name for name in made if not is_folder(folder.work / name)}
    links.update({name: folder.kept / kept["kept"] / name for name in kept["files"] if name in links})
    copies = {name: found for name in sources if (found := fingerprint(folder.work / name))}
    placed, linked = {*before.get("placed", ()), *copies}, {*before.get("linked", ()), *links}
    write_json(folder.record("run"), {"format": FORMAT, "placed": sorted(placed), "linked": sorted(linked)})

    ours = {name for name in linked if (folder.run / name).is_symlink()}  # the program may have replaced one
    discard(folder.run, (placed - {*copies, *made}) | (ours - set(links)))
    copy_changed(folder.work, folder.run, copies)
    for name in made:
        path = folder.run / name
        with contextlib.suppress(FileExistsError, NotADirectoryError):  # the program's own file is there
            if name not in links:
                path.mkdir()
                continue
            if name in ours:
                path.unlink(missing_ok=True)
            path.symlink_to(os.path.relpath(links[name], path.parent))
    flush(folder.run, copies, started)
    placed = {*copies, *made} - set(links)
    record = {"kept": kept["kept"], "placed": sorted(placed), "linked": sorted(links)}
    write_json(folder.record("run"), {"format": FORMAT, **record})


def is_laid_out(folder: Folder, record: Mapping[str, Any]) -> bool:
    return bool((read_stored(folder.record("run")) or {}).get("kept") == record["kept"])


def prune(folder: Folder, wanted: Sequence[str]) -> None:
    """A running job starts its ranks from its own binary, so that one stays however old it is."""
    for home in folder.kept.iterdir():
        if home.name not in wanted and not in_use(home):
            tree = Tree(folder, home)
            tree.save()
            remove(home)
            remove(tree.note)
