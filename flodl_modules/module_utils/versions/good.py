"""The last version that came up on this host. A failed deploy rolls back to it.

A version is a release, and for training what lies apart from it: the record of the build or script, and the
name and identity of its libtorch.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from ..base.files import read_json, remove, write_json
from ..base.installed import NAME, POINTER, Record
from ..base.layout import ABSENT, FORMAT, TEXT_OR_NONE, Layout, has_job, optional, read_stored
from ..base.records import GoodVersion, Manifest
from ..install.release import CONTROLLER, JOIN, active_name
from ..libtorch.claims import Claims
from ..libtorch.ensure import STALL
from ..libtorch.sharing import Sharing
from ..libtorch.store import Libtorch, Store, damaged_libraries, replaced_copies, swap, take_turn
from .pin import Pin, is_outdated

_BUILD = "source/records/build.json"
_BUILT = {"kept": str}
_SCRIPT = {"script": {"tree": TEXT_OR_NONE}, "environments": {str: str}}
_VERSION = {
    "release": str,
    "program": {_BUILD: (_BUILT, ABSENT), str: _SCRIPT},
    **optional(libtorch=TEXT_OR_NONE, copy=TEXT_OR_NONE),
}


def _file(layout: Layout) -> Path:
    return layout.state / "good.json"


def workload_of(manifest: Manifest) -> str:
    return "pipeline" if "model" in manifest else str(manifest.get("workload", "flodl"))


def _program(layout: Layout, release: str | None = None) -> dict[str, Any]:
    """The record of what a release trains with, by its path."""
    join = layout.service(JOIN, release)
    if join is None:
        return {}
    script = join["settings"].get("script")
    path = f"script/records/{script}.json" if script else _BUILD
    record = read_stored(layout.root / path, _SCRIPT if script else _BUILT)
    return {path: record} if record else {}


def _active(layout: Layout) -> dict[str, Any]:
    version = {"format": FORMAT, "release": active_name(layout), "program": _program(layout)}
    return {**version, "libtorch": deployed_variant(layout), "copy": identity_in_use(layout)}


def _known(layout: Layout) -> list[dict[str, Any]]:
    """The good version, and the one that waits for its job to end."""
    good = read_stored(_file(layout), {**_VERSION, "next": (ABSENT, _VERSION)}) or {}
    return [one for one in (good, good.pop("next", None)) if one]


def known_programs(layout: Layout) -> list[dict[str, Any]]:
    """The build or script records of the good version and of the one that waits."""
    return [record for one in _known(layout) for record in one["program"].values()]


def last_good(layout: Layout) -> dict[str, Any] | None:
    """The first known version whose release is still here: an agent removes its old one after a job."""
    return next((one for one in _known(layout) if (layout.releases / one["release"]).is_dir()), None)


def version_of_program(layout: Layout) -> dict[str, Any] | None:
    """The known version that the present build or script belongs to."""
    program = _program(layout)
    return next((one for one in reversed(_known(layout)) if program and one["program"] == program), None)


def describe_good(layout: Layout) -> GoodVersion | None:
    """What a plan needs to know of the last good version."""
    good = last_good(layout)
    manifest = layout.manifest(good["release"]) if good else None
    if not (good and manifest):
        return None
    controls = CONTROLLER in manifest["services"]
    return {"release": good["release"], "workload": workload_of(manifest), "controls": controls}


def is_behind(layout: Layout, release: str | None = None) -> bool:
    """Whether a job runs on other settings, or another build or script, than `release` or the active one."""
    if is_outdated(layout, release):
        return True
    status = layout.running().get(JOIN, {})
    progress = layout.progress(JOIN)
    if not has_job(progress, status):
        return False
    if status.get("release") != (release or active_name(layout)):
        return True
    binary, build = Path(progress.get("binary", "/")), _program(layout, release).get(_BUILD)
    return bool(build and layout.root / "source" in binary.parents and build["kept"] not in binary.parts)


def settle(layout: Layout, *, serves: bool, check: bool) -> bool:
    """Record that the active version has come up, or that this host is meant to run none."""
    wanted = _active(layout) if serves else None
    if wanted and is_behind(layout) and (good := last_good(layout)):
        wanted = {**good, "next": wanted}
    if wanted == read_stored(_file(layout)):
        return False
    if not check:
        write_json(_file(layout), wanted) if wanted else forget(layout)
    return True


def forget(layout: Layout) -> None:
    remove(_file(layout))


def restore_program(layout: Layout, good: Mapping[str, Any]) -> list[str]:
    stale = {path: old for path, old in good["program"].items() if read_json(layout.root / path) != old}
    for path, old in stale.items():
        write_json(layout.root / path, old)
    return ["restore the build" if path == _BUILD else "restore the script" for path in stale]


def spared(layout: Layout) -> set[str]:
    """The names of the builds, trees and environments that a rollback, or a run under way, would need."""
    pin = Pin.read(layout)
    names = pin.uses if pin else set()
    for path, record in (item for one in _known(layout) for item in one["program"].items()):
        kept = [record["kept"]] if path == _BUILD else record["environments"].values()
        names.update(kept, filter(None, [record.get("script", {}).get("tree")]))
    return names


def pending(layout: Layout) -> list[str]:
    """What a deploy has begun here and is not in force yet, in words."""
    active, good = active_name(layout), last_good(layout)
    if active is None:
        return []
    notes = []
    if is_outdated(layout):
        notes.append("an edit, which the next run takes; this run keeps its version")
    elif is_behind(layout):
        notes.append("the running job keeps its version, and the next one takes the new")
    elif good and good["release"] != active:
        notes.append(f"release {active} is on trial, and {good['release']} is the last good one")
    why = "its deploy is under way, was cut short or was rolled back"
    return notes + [f"release {name} is staged, and not active: {why}" for name in staged_releases(layout)]


def staged_releases(layout: Layout) -> list[str]:
    """Those that a deploy has written and not switched to, or has switched back from."""
    used = {active_name(layout), (last_good(layout) or {}).get("release")}
    used.update(status.get("release") for status in layout.running().values())
    return sorted(one.name for one in layout.releases.glob("*") if one.name not in used and not one.suffix)


def places_of(layout: Layout, release: str | None = None) -> tuple[Store, Sharing] | None:
    """A release's libtorch folder and its users. None where the release leaves libtorch to the user."""
    manifest, join = layout.manifest(release), layout.service(JOIN, release)
    if not (manifest and join and join["settings"].get("recipe", {}).get("libtorch")):
        return None
    store = Store.under(layout.flodl_home, {**os.environ, **join["env"]})
    return store, Sharing(store.folder, manifest["cluster"], manifest["host"])


def deployed_variant(layout: Layout) -> str | None:
    """The libtorch variant that deploys have chosen here. None also where none had to change the folder."""
    places = places_of(layout)
    return places[1].own if places else None


def identity_in_use(layout: Layout) -> str | None:
    """The identity of the libtorch in use, which tells it from a later copy in the same folder."""
    places = places_of(layout)
    name = places and places[1].chosen(places[0].active())
    return Libtorch.at(name, places[0].folder / name, "").identity if places and name else None


def restore_variant(layout: Layout, version: Mapping[str, Any]) -> list[str]:
    """Activate the libtorch of a version that `settle` recorded. Returns what had to change, in words."""
    places = places_of(layout, version["release"])
    if not places:
        return []
    store, sharing = places
    pointers = Record(store.folder / NAME, "").own(POINTER)
    users_own = next((one.facts["before"] for one in pointers if one.name == store.pointer.name), None)
    active = store.active()
    name = version.get("libtorch") or users_own
    steps = _swap_back(layout, store, name or sharing.chosen(active), version)
    if not (name and sharing.chosen(active) != name and os.path.isdir(store.folder / name)):
        return steps
    switch = active != name and not sharing.is_anothers(active)
    Claims(Path(os.path.realpath(store.folder)), Record.of(layout).site).claim(store, name, False, switch)
    if switch:
        store.activate(name)
    return [f"restore libtorch {name}"]


def _swap_back(layout: Layout, store: Store, name: str | None, version: Mapping[str, Any]) -> list[str]:
    """Put the version's own copy back, where another has taken the variant's folder since."""
    if not (name and replaced_copies(store.folder, name)):
        return []
    place = store.folder / name
    with take_turn(store.folder / ".lock", lambda text: None, STALL):
        copies = {Libtorch.at(name, one, "").identity: one for one in replaced_copies(store.folder, name)}
        wanted = version["copy"] if "copy" in version else _as_of_record(layout, name, place, copies)
        if wanted not in copies or (place.is_dir() and Libtorch.at(name, place, "").identity == wanted):
            return []
        swap(copies[wanted], place) if os.path.lexists(place) else copies[wanted].rename(place)
    return [f"restore libtorch {name}"]


def _as_of_record(layout: Layout, name: str, place: Path, copies: Mapping[str, Path]) -> str | None:
    """The first release recorded no identity. Take the last whole copy that is older than its record."""
    recorded = _file(layout).stat().st_mtime_ns
    whole = [
        one for one in (place, *copies.values()) if (one / "lib").is_dir() and not damaged_libraries(one)
    ]
    unpacked = {one: (one / "lib").stat().st_mtime_ns for one in whole}
    earlier = sorted((one for one in whole if unpacked[one] <= recorded), key=unpacked.__getitem__)
    return Libtorch.at(name, earlier[-1], "").identity if earlier else None
