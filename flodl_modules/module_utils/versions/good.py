"""The last version that came up on this host, which a failed deploy returns to, and what is yet to apply.

A version is a release, and for training what lies apart from it: the record of the build or script, and the
name and identity of its libtorch.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from ..base.files import read_json, remove, write_json
from ..base.layout import FORMAT, Layout, read_stored
from ..base.records import GoodVersion, Manifest
from ..install.release import CONTROLLER, JOIN, active_name
from .libtorch import deployed_variant, identity_in_use
from .pin import Pin, is_outdated

_BUILD = "source/records/build.json"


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
    record = read_json(layout.root / path)
    return {path: record} if record else {}


def _active(layout: Layout) -> dict[str, Any]:
    version = {"release": active_name(layout), "program": _program(layout)}
    return {
        "format": FORMAT,
        **version,
        "libtorch": deployed_variant(layout),
        "copy": identity_in_use(layout),
    }


def _known(layout: Layout) -> list[dict[str, Any]]:
    """The good version, and the one that waits for its job to end."""
    good = read_stored(_file(layout)) or {}
    return [one for one in (good, good.pop("next", None)) if one]


def known_programs(layout: Layout) -> list[dict[str, Any]]:
    """The records of their builds or scripts."""
    return [record for one in _known(layout) for record in one["program"].values()]


def last_good(layout: Layout) -> dict[str, Any] | None:
    """An agent that has finished its job moves on by itself, and removes the release that it leaves."""
    return next((one for one in _known(layout) if (layout.releases / one["release"]).is_dir()), None)


def version_of_program(layout: Layout) -> dict[str, Any] | None:
    """The known version that the present build or script belongs to."""
    program = _program(layout)
    return next((one for one in reversed(_known(layout)) if program and one["program"] == program), None)


def describe_good(layout: Layout) -> GoodVersion | None:
    """What a plan needs to know of it."""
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
    news = read_json(layout.service_file(JOIN, "progress")) or {}
    if news.get("phase") not in ("dialing", "training") or news.get("pid") != status.get("child"):
        return False
    if status["release"] != (release or active_name(layout)):
        return True
    binary, build = Path(news.get("binary", "/")), _program(layout, release).get(_BUILD)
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
