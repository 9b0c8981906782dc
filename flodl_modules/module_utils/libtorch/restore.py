"""Returns a host to the variant of a version that came up. A deploy prunes that only after the next has."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from ..installed import NAME, Record
from ..layout import Layout
from .claims import Claims
from .ensure import STALL
from .sharing import POINTER
from .store import Libtorch, Store, damaged_libraries, replaced_copies, swap
from .turn import take_turn
from .used import places_of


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
