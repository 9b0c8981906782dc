"""Returns a host to the variant of a version that came up. A deploy prunes that only after the next has."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from ..installed import NAME, Record
from ..layout import Layout
from .claims import Claims
from .sharing import POINTER
from .used import places_of


def restore_variant(layout: Layout, version: Mapping[str, Any]) -> list[str]:
    """`version` is as good.py records it. Returns what had to change, in words."""
    places = places_of(layout, version["release"])
    if not places:
        return []
    store, sharing = places
    pointers = Record(store.folder / NAME, "").own(POINTER)
    users_own = next((one.facts["before"] for one in pointers if one.name == store.pointer.name), None)
    name, active = version.get("libtorch") or users_own, store.active()
    if not (name and sharing.chosen(active) != name and os.path.isdir(store.folder / name)):
        return []
    switch = active != name and not sharing.is_anothers(active)
    Claims(Path(os.path.realpath(store.folder)), Record.of(layout).site).claim(store, name, False, switch)
    if switch:
        store.activate(name)
    return [f"restore libtorch {name}"]
