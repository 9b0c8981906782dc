"""Whether a host may be baked, and whether it may be sealed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterable, Mapping

from ..base.entry import ACCOUNT_ARGUMENTS
from ..base.findings import refuse
from ..base.layout import read_stored
from ..base.looks import entries, listed, read
from .seal import Disk

BUILDER_ARGUMENTS = {
    **ACCOUNT_ARGUMENTS,
    "cluster": {"type": "str", "required": True},
    "home": {"type": "str"},
    "control": {"type": "dict"},
}
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's own, whose number is fixed


def marks() -> dict[str, Any]:
    """What tells this machine from others, by whatever name or connection it is reached."""
    return {
        "boot": read(Path("/proc/sys/kernel/random/boot_id")).strip(),
        "folders": [mark for folder in ("/etc", "/var/log", Path.home()) if (mark := _mark(folder))],
    }


def _mark(folder: str | Path) -> list[int] | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return [status.st_dev, status.st_ino]


def runs_the_playbook(control: Mapping[str, Any], homes: list[Path]) -> bool:
    """Whether sealing here would reach the files of the control node, whose `marks` are given.

    A chroot or a container on the control node shares its kernel, but has folders of its own.
    """
    own = marks()
    if own["boot"] and control["boot"] and own["boot"] != control["boot"]:
        return False
    if any(mark in control["folders"] for mark in (*own["folders"], *map(_mark, homes))):
        return True
    # The playbook runs in a container, and this is the machine beneath it.
    try:
        outermost = os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE
    except OSError:
        return False
    return own["boot"] == control["boot"] and outermost and _mark("/proc/1/root") == _mark("/")


def check_builder(control: Mapping[str, Any] | None, flodl_home: Path) -> None:
    """`control` is the `marks` of a machine that must not be sealed."""
    disk = Disk(Path("/"))
    if control and runs_the_playbook(control, disk.homes()):
        cause = "This host is the machine that runs the playbook, and sealing would destroy its keys."
        fix = "Bake another machine. To seal this one, add --this-machine (flodl_seal_this_machine=true)."
        raise refuse("seal-this-machine", cause, fix, permanent=True)
    if os.geteuid() != 0:
        cause = "An image holds a system unit, and this login is not root."
        raise refuse("needs-root", cause, "Set deploy.become: true, or log in as root.", permanent=True)
    _require_idle(disk.flodl_homes(flodl_home))


def _require_idle(flodl_homes: Iterable[Path]) -> None:
    """A deployed host would join twice after a bake, and lose its token and keys to a seal."""
    units = entries(Path("/etc/systemd/system"), "flodl-")
    deployed = [file.name for file in units if '"agent"' in read(file)]
    for folder in flodl_homes:
        for record in [] if deployed else folder.glob("clusters/*/hosts/*/state/services.json"):
            services = (read_stored(record, {"services": dict}) or {}).get("services", ())
            deployed += [f"{service} of cluster {record.parents[3].name}" for service in services]
    if deployed:
        cause = f"This host is deployed: it has {listed(deployed)}."
        fix = "Bake a fresh machine (name it with -i and --limit), or run `fdl-deploy down` here first."
        raise refuse("builder-in-use", cause, fix, permanent=True)
