"""All that we have written in a host's own folder and in its folders of weights, as listings for `owned`."""

from __future__ import annotations

import fnmatch
import os
from pathlib import Path
from typing import Callable, Iterable, Iterator

from ..base.installed import LIBTORCH, TREE, Record, mount_holding
from ..base.layout import Layout, read_stored
from ..base.mounts import mounts_below
from ..base.owned import BY_NAME, SAVED, Listing, is_folder, named_in, under, written_in
from ..base.site import Site
from ..install.weights import SUFFIX
from ..source.kept import written_beside_binary
from ..source.mirror import written_in_fetched
from ..source.order import Folder
from ..source.trees import noted
from ..source.work import written_in_work
from ..system.services import SYSTEM, USER, Units

_HEX = "[0-9a-f]"
_BLOB = f"incoming/{_HEX * 64}*"
# Our records, locks, keys and unfinished work. They change as we run, so they go by their names.
BOOKKEEPING = (
    *("lock", "current", "current.next", "roster.json", "build", _BLOB, "incoming/app.pyz"),
    *(f"state/{name}.json" for name in ("assignment", "checkpoints", "data", "good", "hold", "identity")),
    *(f"state/{name}.json" for name in ("outcome", "pin", "retiring", "run", "services", "signature")),
    *(f"run/*.{kind}*" for kind in ("lock", "status", "fault", "progress", "wake", "restart")),
    *(f"ssh/{name}" for name in ("tunnel", "data", "source", "known_hosts", "known_hosts.old")),
    *("state/damaged", f"fetched/*/*/*{SUFFIX}*", "fetched/*/*/arriving", "fetched/*/ledger.json"),
    *(f"source/records/{name}.json" for name in ("build", "work", "run", "job", "made-*", "answer-*")),
    *("source/build.lock", "source/run.lock", "source/build.log", "source/records/fetch*.json"),
    *("script/lock", "script/build.log", "script/records/fetch*.json", f"script/records/{_HEX * 16}.json"),
    *("script/placed.json", "script/written.json", "script/torchrun.py"),
)
_SEALED = ("releases/*", "envs/*", "pythons/*", "script/trees/*")
LEDGER = "ledger.json"


def _matches(root: Path, patterns: Iterable[str]) -> Iterator[str]:
    """As a glob that follows no link and asks no mount. A file's temporary twin matches too."""
    mounts = mounts_below(root)

    def search(folder: Path, parts: list[str]) -> Iterator[Path]:
        names = os.listdir(folder) if folder not in mounts and is_folder(folder) else []
        twins = fnmatch.filter(names, f".{parts[0]}.*") if len(parts) == 1 else []
        for path in (folder / name for name in (*fnmatch.filter(names, parts[0]), *twins)):
            if path not in mounts:
                yield from search(path, parts[1:]) if parts[1:] else [path]

    return (str(path.relative_to(root)) for one in patterns for path in search(root, one.split("/")))


def is_installed(layout: Layout) -> bool:
    """A purge may leave the folder itself, with logs and what a program wrote."""
    return any(_matches(layout.root.resolve(), (*BOOKKEEPING, "releases/*/release.json")))


def written_in_host(layout: Layout, stores: Iterable[Path] = ()) -> Listing:
    """`layout` and `stores` are resolved. Logs are left out."""
    root, written = layout.root, dict.fromkeys(_matches(layout.root, BOOKKEEPING), BY_NAME)
    build, script = Folder(root / "source"), Folder(root / "script")
    readers: dict[str, Callable[[Path], Listing]] = {
        **dict.fromkeys(_SEALED, written_in),
        "weights/flodl-shards/*/*": written_in_store,
        "source/kept/*": lambda home: written_beside_binary(build, home),
        "source/work": lambda _: written_in_work(build),
        "source/run": lambda run: noted(build.record("run"), run),
        "script/run": lambda run: noted(script.root / "placed.json", run),
        "source/fetched": lambda _: written_in_fetched(build),
        "script/fetched": lambda _: written_in_fetched(script),
    }
    for pattern, read in readers.items():
        for name in _matches(root, [pattern]):
            if is_folder(root / name):
                written.update(under(name, read(root / name)))
    for store in stores:
        if root in store.parents:
            written.update(under(str(store.relative_to(root)), written_in_store(store)))
    return written


def written_in_store(store: Path) -> Listing:
    """The ledger names each file by the path that `ckpt_dir` then gave it."""
    written = dict.fromkeys(_matches(store, [LEDGER, _BLOB, "*/*.partial"]), BY_NAME)
    try:
        files = (read_stored(store / LEDGER) or {})["files"]
        written.update({"/".join(name.split("/")[-2:]): f"file {files[name]['sha256']}" for name in files})
    except (KeyError, TypeError, AttributeError):
        written.pop(LEDGER, None)
    return written


def pipeline_logs(layout: Layout) -> Listing:
    """A training job's logs are the record of its runs, and so is its controller's."""
    logs = list(_matches(layout.root, ["logs/node-*.log*"]))
    trained = any(_matches(layout.root, ["logs/join.log*", "state/run.json"]))
    if not trained and (logs or "model" in (layout.manifest() or {})):
        logs += _matches(layout.root, ["logs/controller.log*"])
    return dict.fromkeys(logs, BY_NAME)


def saved_folders(layout: Layout) -> list[Path]:
    """Each lies on the disk of the files that it gets. One behind a new mount is not asked."""
    record = Record.of(layout)
    places = [(entry, entry.path.parent) for entry in record.own(TREE)]
    places += [(entry, entry.path) for entry in record.own(LIBTORCH)]
    others = [place / SAVED for entry, place in places if entry.facts["mount"] == mount_holding(entry.path)]
    return list(dict.fromkeys([layout.saved, *others]))


def saved_units(site: Site) -> list[Path]:
    stems = (Units(site, SYSTEM).file("").stem, f"flodl-{site.cluster}-network")
    folders = [Units(site, kind).folder for kind in (SYSTEM, USER)]
    patterns = [f"{stem}*.service{end}.{SAVED}-*" for stem in stems for end in ("", ".d/*")]
    return sorted({file for folder in folders for pattern in patterns for file in folder.glob(pattern)})


def saved_files(site: Site) -> list[str]:
    """What has been set aside on this host and is still there, for the report."""
    files = [file for folder in saved_folders(site.layout) for file in named_in(folder)]
    return [*files, *map(str, saved_units(site))]
