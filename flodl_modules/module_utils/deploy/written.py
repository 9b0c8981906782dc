"""All that we have written on a host, and which of it is no longer needed.

Only `tidy` removes that, which a deploy calls once its release has come up.
"""

from __future__ import annotations

import fnmatch
import os
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping

from ..base.account import Account
from ..base.installed import LIBTORCH, TREE, Record, mount_holding
from ..base.layout import SERVICE_FILES, Layout, read_stored
from ..base.mounts import is_direct, mounts_below
from ..base.owned import BY_NAME, SAVED, Listing, clear, is_folder, named_in, under, written_in
from ..base.processes import in_use
from ..base.records import Manifest
from ..base.site import Site
from ..install.release import (
    CONTROLLER,
    JOIN,
    SCRIPT_ENVIRONMENTS,
    active_name,
    model_of,
    runs_as_wanted,
    store_of,
)
from ..install.weights import SUFFIX, Store, spare_files
from ..libtorch.claims import Claims
from ..script.record import ScriptStore
from ..source.fetch import written_in_fetched
from ..source.kept import written_beside_binary
from ..source.order import Folder
from ..source.trees import noted
from ..source.work import written_in_work
from ..system.launchd import Daemons
from ..system.services import SYSTEM, USER, Units

_HEX = "[0-9a-f]"
_BLOB = f"incoming/{_HEX * 64}*"
# Our records, locks, keys and unfinished work. They change as we run, so they go by their names.
BOOKKEEPING = (
    *("lock", "current", "current.next", "roster.json", "build", _BLOB, "incoming/app.pyz"),
    *(f"state/{name}.json" for name in ("assignment", "checkpoints", "data", "good", "hold", "identity")),
    *(f"state/{name}.json" for name in ("outcome", "pin", "retiring", "run", "services", "signature")),
    *("state/runs.json", "state/history.json", "state/outputs.json"),
    *("state/assignment-*.json", "state/keys.json", "state/keys-node-*.json"),
    *(f"run/*.{kind}*" for kind in SERVICE_FILES),
    *(f"ssh/{name}" for name in ("tunnel", "data", "source", "farm", "known_hosts", "known_hosts.old")),
    *("state/damaged", f"fetched/*/*/*{SUFFIX}*", "fetched/*/*/arriving", "fetched/*/ledger.json"),
    *(f"source/records/{name}.json" for name in ("build", "work", "run", "job", "made-*", "answer-*")),
    *("source/build.lock", "source/run.lock", "source/build.log", "source/records/fetch*.json"),
    *("script/lock", "script/build.log", "script/records/fetch*.json", f"script/records/{_HEX * 16}.json"),
    *("script/placed.json", "script/written.json", "script/torchrun.py", "script/fetched.partial"),
    *("script/hook/sitecustomize.py", "script/hook/__pycache__/*"),
)
_SEALED = ("releases/*", "envs/*", "pythons/*", "script/trees/*")
LEDGER = "ledger.json"
SHARDS = "flodl-shards"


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
    if ledger := read_stored(store / LEDGER, {"files": {str: {"sha256": str}}}):
        files = ledger["files"]
        written.update({"/".join(name.split("/")[-2:]): f"file {files[name]['sha256']}" for name in files})
    else:
        written.pop(LEDGER, None)
    return written


def disposable_logs(layout: Layout) -> Listing:
    """All but a training job's and its controller's, which are the record of its runs."""
    manifest = layout.manifest()
    logs = list(_matches(layout.root, ["logs/node-*.log*"]))
    trained = any(_matches(layout.root, ["logs/join.log*", "state/run.json"]))
    if not trained and (logs or "model" in (manifest or {})):
        logs += _matches(layout.root, ["logs/controller.log*"])
    services = manifest.get("services", {}) if manifest else {}
    logs += _matches(layout.root, [f"logs/{name}.log*" for name in services if "check" in services[name]])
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
    daemon = Daemons(site).file("")
    folders.append(daemon.parent)
    patterns.append(f"{daemon.stem}*.plist.{SAVED}-*")
    return sorted({file for folder in folders for pattern in patterns for file in folder.glob(pattern)})


def saved_files(site: Site) -> list[str]:
    """What has been set aside on this host and is still there, for the report."""
    files = [file for folder in saved_folders(site.layout) for file in named_in(folder)]
    return [*files, *map(str, saved_units(site))]


def leftovers(layout: Layout, account: Account) -> list[Path]:
    """What neither the active release nor a running service has a use for."""
    if layout.manifest() is None:
        return []
    return [*_spare(layout, account), *(path for claims in _claims(layout) for path in claims.spare())]


def tidy(layout: Layout, account: Account, *, check: bool) -> bool:
    spare = leftovers(layout, account)
    if spare and not check:
        with layout.lock():
            _clear(Layout(layout.root.resolve()), _spare(layout, account))
            for claims in _claims(layout):
                claims.prune()
    return bool(spare)


def _clear(layout: Layout, paths: list[Path]) -> None:
    written = written_in_host(layout) if paths else {}
    for path in paths:
        store = next((one for one in (path, *path.parents) if one.parent.parent.name == SHARDS), None)
        if store:
            clear(store, store.parent / SAVED, written_in_store(store), os.path.relpath(path, store))
        else:
            clear(layout.root, layout.saved, written, os.path.relpath(path, layout.root))


def _claims(layout: Layout) -> list[Claims]:
    record = Record.of(layout)
    return [Claims(entry.path, record.site) for entry in record.own(LIBTORCH)]


def _spare(layout: Layout, account: Account) -> list[Path]:
    layout, running = Layout(layout.root.resolve()), layout.running()
    manifest = layout.manifest()
    assert manifest
    used = set(filter(None, [active_name(layout), *(status.get("release") for status in running.values())]))
    services = [known["services"] for known in map(layout.manifest, used) if known]
    joins = [one[JOIN]["settings"] for one in services if JOIN in one]
    found = [folder for folder in layout.releases.iterdir() if folder.name not in used]
    found += ScriptStore(layout).spare({join.get("script") for join in joins})
    environments = {(layout.releases / name / "env").resolve() for name in used}
    environments.update(
        one.resolve() for one in layout.envs.glob(f"{SCRIPT_ENVIRONMENTS}*") if one not in found
    )
    pythons = {folder for one in environments for folder in (one / "bin" / "python").resolve().parents}
    found += [one for one in layout.envs.glob("*") if one.resolve() not in environments and one not in found]
    found += [folder for folder in layout.pythons.glob("*") if folder.resolve() not in pythons]
    fetching = [name for name, spec in manifest["services"].items() if spec["settings"].get("fetches")]
    found += [folder for folder in layout.fetched.glob("*") if folder.name not in fetching]
    found += layout.incoming.glob("*")
    found += _sources(layout, joins) if joins else ()
    return [*_weights(layout, account, manifest, running), *_reachable(layout.root, found)]


def _sources(layout: Layout, joins: list[dict[str, Any]]) -> list[Path]:
    """Those of a host that now trains from `bin`, or for the other workload. What a program wrote stays."""
    build, script = Folder(layout.root / "source"), Folder(ScriptStore(layout).root)
    spare = [] if any(join.get("script") for join in joins) else [script.fetched]
    if not (any(join["recipe"].get("source") for join in joins) or build.record("job").exists()):
        spare += [build.fetched, build.work, build.kept]
    return [folder for folder in spare if os.path.lexists(folder) and not in_use(folder)]


def _weights(
    layout: Layout, account: Account, manifest: Manifest, running: Mapping[str, Mapping[str, Any]]
) -> Iterator[Path]:
    nodes = [(manifest, node) for node in manifest["nodes"].values()]
    for service, status in running.items():
        controls = service == CONTROLLER and service in manifest["services"]
        if controls and runs_as_wanted(status, manifest, service):
            continue  # it has taken up the active release's weights
        theirs = layout.manifest(status["release"]) if status.get("release") else None
        nodes += [(theirs, theirs["nodes"][service])] if theirs and service in theirs["nodes"] else []
    spare: dict[Path, set[Path]] = {}
    for known, node in nodes:
        store = store_of(account, known, node)
        real = Store(store.ckpt_dir, store.folder.parent.resolve() / store.folder.name)
        files = set(spare_files(real, model_of(known, node)["signature"], node["units"]))
        spare[real.folder] = spare.get(real.folder, files) & files
    for folder, files in spare.items():
        yield from _reachable(folder, sorted(files))
    for entry in Record.of(layout).own(TREE):
        store_path = entry.path
        left = entry.facts.get("weights") and store_path not in spare
        if left and entry.facts["mount"] == mount_holding(store_path) and os.path.lexists(store_path):
            yield from _reachable(store_path.parent, [store_path])


def _reachable(folder: Path, paths: list[Path]) -> list[Path]:
    """Without those behind a link or with a mount, which no run would ever get rid of."""
    mounts = [point for point in mounts_below(folder) if point != folder] if paths else []
    whole = (path for path in paths if not any(path in point.parents for point in mounts))
    return [path for path in whole if is_direct(folder, path, mounts)]
