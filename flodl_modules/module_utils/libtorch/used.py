"""The variant that a deployed agent runs on."""

from __future__ import annotations

import os

from ..layout import Layout
from ..release import JOIN
from .sharing import Sharing
from .store import Libtorch, Store


def places_of(layout: Layout, release: str | None = None) -> tuple[Store, Sharing] | None:
    """None where the release leaves libtorch to the user."""
    manifest = layout.manifest(release) or {}
    join = manifest.get("services", {}).get(JOIN)
    if not (join and join["settings"].get("recipe", {}).get("libtorch")):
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
