"""`deploy.drivers`: which GPU drivers a deploy installs, and from where."""

from __future__ import annotations

import os
from typing import Any

from .model import Drivers
from .schema import Document

AT = ("deploy", "drivers")
ARMOUR = "-----BEGIN PGP PUBLIC KEY BLOCK-----"
KEY_BYTES = 1 << 16


def build_drivers(doc: Document) -> Drivers | None:
    given = doc.get(*AT, default=False)
    if given is False:
        return None
    settings = {} if given is True else given
    vendors = {vendor: _vendor(doc, vendor) for vendor in ("nvidia", "amd") if vendor in settings}
    return Drivers(settings.get("reboot", False), vendors)


def _vendor(doc: Document, vendor: str) -> dict[str, Any]:
    settings, at = dict(doc.get(*AT, vendor)), (*AT, vendor)
    if "mirror" in settings and not doc.given(*at, "key"):
        cause = f"deploy.drivers.{vendor} has a mirror, and no key with which to check its packages."
        doc.flag(
            (*at, "mirror"), "missing-key", cause, "Add `key`: a file with the public key that signs them."
        )
    if path := doc.path(*at, "key"):
        readable = os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) < KEY_BYTES
        settings["key"] = path.read_text(errors="replace") if readable else ""
        if ARMOUR not in settings["key"] or "PRIVATE KEY" in settings["key"]:
            cause = f"{path} is not a readable file with only a public OpenPGP key as text."
            doc.flag((*at, "key"), "file-unreadable", cause, "Make one with `gpg --export --armor`.")
    return settings
