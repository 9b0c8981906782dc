"""The name that a clone joins under."""

from __future__ import annotations

import re
import secrets
import socket

from ..files import digest, write_json
from ..layout import FORMAT, read_stored
from ..probe.looks import read
from .record import Places


def own_name(places: Places, prefix: str | None) -> str:
    """Made at the first boot and then kept. It is random: clones may share a host name and a DMI UUID.

    It belongs to one machine id, so a disk that was copied with a name on it gets a new one with a new id.
    """
    machine = digest(["flodl-deploy identity", read(places.root / "etc/machine-id").strip()])
    record = read_stored(places.identity)
    if record is None or record.get("machine") != machine:
        stem = re.sub(r"[^A-Za-z0-9]+", "-", prefix or socket.gethostname().partition(".")[0])
        name = f"{stem[:48].strip('-') or 'clone'}-{secrets.token_hex(4)}"
        record = {"format": FORMAT, "machine": machine, "name": name}
        write_json(places.identity, record)
    return str(record["name"])
