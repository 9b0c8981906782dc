"""Keeps a listing of the origin's copy, since rsync and git would overwrite any file in it."""

from __future__ import annotations

import contextlib
from typing import Iterator

from ..base.files import digest, write_json
from ..base.layout import FORMAT, read_stored
from ..base.owned import (
    BY_NAME,
    Listing,
    fingerprint,
    is_folder,
    listing_in,
    listing_of,
    set_aside,
    take_back,
    under,
)
from .manifest import NAME
from .order import Folder


def written_in_fetched(folder: Folder) -> Listing:
    written = listing_in(read_stored(folder.record("fetched")) or {})
    return {**(_unlisted(folder) if written is None else written), "git/.git": BY_NAME}


def _unlisted(folder: Folder) -> Listing:
    """The first release kept no listing, but a build's record or a script's tree has the same files."""
    written: Listing = {}
    built = (read_stored(folder.record("build")) or {}).get("listing")
    copies = [folder.work, *folder.root.glob("trees/*")]
    for tree in filter(is_folder, (folder.fetched / "files", folder.fetched / "git")):
        listing = listing_of(tree)
        if digest(listing) != built:
            listing = {
                name: found
                for name, found in listing.items()
                if name == NAME or any(fingerprint(copy / name) == found for copy in copies)
            }
        written.update(under(tree.name, listing))
    return written


@contextlib.contextmanager
def fetching(folder: Folder) -> Iterator[bool]:
    """Sets aside what is not ours, and lists what the fetch leaves. Yields whether anything was moved."""
    others = take_back(folder.fetched, written_in_fetched(folder), check=True).others
    for path in others:
        set_aside(path, folder.saved)
    try:
        yield bool(others)
    finally:
        record = {"format": FORMAT, "written": listing_of(folder.fetched) if folder.fetched.is_dir() else {}}
        if record != read_stored(folder.record("fetched")):
            write_json(folder.record("fetched"), record)
