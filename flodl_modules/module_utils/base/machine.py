"""What tells one machine from another, and the check that a host is the machine it was deployed on."""

from __future__ import annotations

import os
import socket
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

from .files import digest
from .findings import Refusal, refuse
from .layout import Layout
from .looks import entries, read
from .site import Site

MACHINE_ID = Path("/etc/machine-id")
HOST_KEY = "key:"


def this_machine() -> str:
    """Clones of one image often share a machine id, so the name counts too."""
    return digest([socket.gethostname(), MACHINE_ID.read_bytes().hex() if MACHINE_ID.is_file() else ""])


def identity(layout: Layout | None) -> dict[str, Any]:
    """`marks` has a digest each of the hostname, the machine id and every SSH host key."""
    files = (file for file in entries(Path("/etc/ssh"), "ssh_host_") if file.name.endswith("_key.pub"))
    keys = [HOST_KEY + digest(words[:2]) for file in files if (words := read(file).split())]
    marks = [f"name:{digest(socket.gethostname())}", f"id:{digest(['flodl', read(MACHINE_ID)])}", *keys]
    return {
        "machine": this_machine(),
        "marks": marks,
        "has_folder": bool(layout and os.path.isdir(layout.root)),
    }


def keys_differ(some: Collection[str], others: Collection[str]) -> bool:
    """Whether two sets of marks both have host keys, and none in common."""
    ours, theirs = ({mark for mark in marks if mark.startswith(HOST_KEY)} for marks in (some, others))
    return bool(ours and theirs and ours.isdisjoint(theirs))


def is_same_machine(recorded: Mapping[str, Any], found: Mapping[str, Any]) -> bool:
    """A machine that still has the host's folder may have a new hostname or a new machine id, not both."""
    if keys_differ(recorded["marks"], found["marks"]):
        return False
    kept = [mark for mark in recorded["marks"] if mark in found["marks"] and not mark.startswith(HOST_KEY)]
    return bool(recorded["machine"] == found["machine"] or (kept and found["has_folder"]))


def require_machine(site: Site, expected: Sequence[Mapping[str, Any]]) -> None:
    """The site's folder is looked for only where that decides, as its file system may hang."""
    bare = identity(None)
    doubted = [one for one in expected if not is_same_machine(one, bare)]
    found = site.do(lambda: identity(site.layout)) if doubted else bare
    if not all(is_same_machine(one, found) for one in doubted):
        raise wrong_machine([site.host], "down")


def wrong_machine(hosts: Sequence[str], command: str) -> Refusal:
    names, flags = ", ".join(hosts), " ".join(f"--forget {host}" for host in hosts)
    cause = (
        f"The machine that answers as {names} is not the one that this cluster was deployed on: "
        "its SSH host keys, machine id or hostname differ. It was left as it is."
    )
    fix = (
        "Check deploy.ssh_config, the inventory and DNS. "
        f"If it was reinstalled or replaced, run `fdl-deploy {command} {flags}` once."
    )
    return refuse("wrong-machine", cause, fix, permanent=True).on(*hosts)
