"""What a clone is given at boot: as a systemd credential, or as a file that cloud-init or anyone writes."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from ..base.findings import refuse
from .record import Image, Places

PURPOSES = ("tunnel", "data", "source")
NAMES = ("token", "key", *(f"{purpose}_key" for purpose in PURPOSES), "known_hosts", "name", "env")
CREDENTIAL = "flodl.{}"
LIMIT = 65536
_FORMS = {
    "token": (r"[0-9a-fA-F]{32}", "32 hex digits"),
    "key": (r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----\n.*\n-----END [A-Z ]*PRIVATE KEY-----", "a private key"),
    "name": (r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", "a host name of up to 63 characters"),
}


@dataclass(frozen=True)
class Inputs:
    token: str | None
    keys: Mapping[str, str]  # by purpose
    known_hosts: Sequence[str]
    name: str | None
    env: Mapping[str, str]


def read_inputs(image: Image, places: Places, own_key: Path | None) -> Inputs:
    """Refuses until all that the image awaits has arrived whole. `own_key` is the recipe's identity_file."""
    given = {name: text for name in NAMES if (text := _read(places, name))}
    keys = {use: key for use in PURPOSES if (key := given.get(f"{use}_key") or given.get("key"))}
    have = {*given, *keys, *(PURPOSES if own_key and os.path.exists(own_key) else ())}
    missing = dict.fromkeys("key" if name in PURPOSES else name for name in image.awaits if name not in have)
    if missing:
        files = " and ".join(str(places.inputs / name) for name in missing)
        credentials = " and ".join(map(CREDENTIAL.format, missing))
        fix = f"Write {files}, or boot with the systemd credential {credentials}."
        raise refuse("awaiting-secret", f"Waiting for the {' and the '.join(missing)}.", fix)
    return Inputs(
        token=given.get("token", "").lower() or None,
        keys=keys,
        known_hosts=given.get("known_hosts", "").splitlines(),
        name=given.get("name"),
        env=_variables(given.get("env", "")),
    )


def _read(places: Places, name: str) -> str | None:
    """A file wins over a credential, since only a file can be corrected without a new boot."""
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")
    for file in (
        places.inputs / name,
        *([Path(credentials, CREDENTIAL.format(name))] if credentials else ()),
    ):
        if not file.is_file():
            continue
        with file.open("rb") as stream:
            data = stream.read(LIMIT + 1)
        text = data.decode(errors="replace").replace("\r\n", "\n").strip()
        if not text:
            continue
        pattern, form = _FORMS.get(name.rpartition("_")[2], (r"[^\0]*", "text"))
        if len(data) > LIMIT or not re.fullmatch(pattern, text):
            cause = f"{file} is over {LIMIT} bytes." if len(data) > LIMIT else f"{file} is not {form}."
            raise refuse("bad-boot-input", cause, "Correct it. It is read again within seconds.")
        return text
    return None


def _variables(text: str) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if found := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", line):
            variables[found[1]] = found[2]
        elif line and not line.startswith("#"):
            cause = f"Line {number} of the env given at boot is not NAME=value."
            raise refuse("bad-boot-input", cause, "Correct it. It is read again within seconds.")
    return variables
