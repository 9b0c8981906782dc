"""The variant that a deployed agent runs on, and the way back to that of the last good version."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from ..base.installed import NAME, Record
from ..base.layout import Layout
from ..install.release import JOIN
from ..libtorch.claims import Claims
from ..libtorch.ensure import STALL
from ..libtorch.sharing import POINTER, Sharing
from ..libtorch.store import Libtorch, Store, damaged_libraries, replaced_copies, swap
from ..libtorch.turn import take_turn


def places_of(layout: Layout, release: str | None = None) -> tuple[Store, Sharing] | None:
    """None where the release leaves libtorch to the user."""
    manifest, join = layout.manifest(release), layout.service(JOIN, release)
    if not (manifest and join and join["settings"].get("recipe", {}).get("libtorch")):
        return None
    store = Store.under(layout.flodl_home, {**os.environ, **join["env"]})
    return store, Sharing(store.folder, manifest["cluster"], manifest["host"])


def deployed_variant(layout: Layout) -> str | None:
    """None also where no deploy has had to change the folder."""
    places = places_of(layout)
    return places[1].own if places else None


def identity_in_use(layout: Layout) -> str | None:
    """Tells the variant from what later takes its place in the same folder."""
    places = places_of(layout)
    name = places and places[1].chosen(places[0].active())
    return Libtorch.at(name, places[0].folder / name, "").identity if places and name else None


def restore_variant(layout: Layout, version: Mapping[str, Any]) -> list[str]:
    """`version` is as good.py records it. Returns what had to change, in words."""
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
    """Where another copy has taken the variant's folder since."""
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
    """The first release recorded no identity: that of the last whole copy to be unpacked before it did."""
    recorded = (layout.state / "good.json").stat().st_mtime_ns
    whole = [
        one for one in (place, *copies.values()) if (one / "lib").is_dir() and not damaged_libraries(one)
    ]
    unpacked = {one: (one / "lib").stat().st_mtime_ns for one in whole}
    earlier = sorted((one for one in whole if unpacked[one] <= recorded), key=unpacked.__getitem__)
    return Libtorch.at(name, earlier[-1], "").identity if earlier else None
