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
        wanted = version.get("copy")
        if "copy" not in version:  # the first release's record: the copy that has been replaced since
            since = (layout.state / "good.json").stat().st_mtime_ns
            later = (key for key, one in copies.items() if one.stat().st_ctime_ns >= since)
            wanted = next((key for key in later if not damaged_libraries(copies[key])), None)
        if wanted not in copies or (place.is_dir() and Libtorch.at(name, place, "").identity == wanted):
            return []
        swap(copies[wanted], place) if os.path.lexists(place) else copies[wanted].rename(place)
    return [f"restore libtorch {name}"]
