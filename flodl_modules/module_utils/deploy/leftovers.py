"""What a host no longer needs. Only `tidy` removes it, which a deploy calls once its release has come up."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator, Mapping

from ..base.account import Account
from ..base.installed import LIBTORCH, TREE, Record, mount_holding
from ..base.layout import Layout
from ..base.mounts import is_direct, mounts_below
from ..base.owned import SAVED, clear
from ..base.processes import in_use
from ..base.records import Manifest
from ..install.release import JOIN, SCRIPT_ENVIRONMENTS, active_name, store_of
from ..install.weights import Store, spare_files
from ..libtorch.claims import Claims
from ..script.record import ScriptStore
from ..source.order import Folder
from .written import written_in_host, written_in_store

SHARDS = "flodl-shards"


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
        theirs = layout.manifest(status["release"]) if status.get("release") else None
        nodes += [(theirs, theirs["nodes"][service])] if theirs and service in theirs["nodes"] else []
    spare: dict[Path, set[Path]] = {}
    for known, node in nodes:
        store = store_of(account, known, node)
        real = Store(store.ckpt_dir, store.folder.parent.resolve() / store.folder.name)
        files = set(spare_files(real, known["model"]["signature"], node["units"]))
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
