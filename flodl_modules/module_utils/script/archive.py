"""Unpacks a source folder that the control node has sent.

The archive is a zip. Its index lists the whole folder, and each other member is one file's content, named
by its SHA-256. Content that the host has from the last send may be left out.
"""

from __future__ import annotations

import json
import shutil
import zipfile
from typing import Any

from ..base.files import remove
from ..base.findings import refuse
from ..base.owned import Listing, fingerprint, listing_of
from ..source import trees
from ..source.fetch import fetching
from ..source.order import Folder

INDEX = "index.json"
NEEDS_DEPLOY = "needs-deploy"


def index_of(archive: zipfile.ZipFile) -> dict[str, Any]:
    return dict(json.loads(archive.read(INDEX)))


def contents_of(listing: Listing) -> dict[str, str]:
    """The SHA-256 of each regular file."""
    parts = {name: found.partition(" ") for name, found in listing.items()}
    return {name: sha256 for name, (kind, _, sha256) in parts.items() if kind in ("file", "program")}


def sent_listing(folder: Folder) -> Listing:
    """What the host has from the last send."""
    return listing_of(folder.fetched / "files") if (folder.fetched / "files").is_dir() else {}


def unpack(archive: zipfile.ZipFile, folder: Folder) -> None:
    """Make the host's copy equal to the sent folder. The caller holds the lock."""
    listing = index_of(archive)["listing"]
    if any(part in ("", ".", "..") for name in listing for part in name.split("/")):
        raise refuse("bad-source", "The sent folder names a path outside itself.", "Send it again.")
    wanted = {name: listing[name] for name in sorted(listing, key=lambda name: name.split("/"))}
    tree, arrived, members = (
        folder.fetched / "files",
        folder.root / "fetched.partial",
        set(archive.namelist()),
    )
    with fetching(folder):
        tree.mkdir(parents=True, exist_ok=True)
        for other in set(folder.fetched.iterdir()) - {tree}:
            remove(other)
        before = listing_of(tree)
        held = {sha256: tree / name for name, sha256 in contents_of(before).items()}
        remove(arrived)
        try:
            for name, sha256 in contents_of(wanted).items():
                if before.get(name) == wanted[name]:
                    continue
                file = arrived / name
                file.parent.mkdir(parents=True, exist_ok=True)
                if sha256 in members or sha256 in held:
                    content = archive.open(sha256) if sha256 in members else held[sha256].open("rb")
                    with content, file.open("wb") as stream:
                        shutil.copyfileobj(content, stream)
                    file.chmod(0o755 if wanted[name].startswith("program ") else 0o644)
                if fingerprint(file) != wanted[name]:
                    raise refuse(NEEDS_DEPLOY, f"{name!r} has not arrived whole.", "Run `fdl-deploy up`.")
            trees.update(arrived, tree, wanted, before, folder.saved)
        finally:
            remove(arrived)
