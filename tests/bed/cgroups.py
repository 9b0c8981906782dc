"""Control groups, which let a bed find and end every process that it started."""

import os
from pathlib import Path

from .process import StrPath, wait_until


def current() -> Path | None:
    """This process's folder in the cgroup2 hierarchy, if one is mounted."""
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    root = next((fields[1] for fields in mounts if fields[2] == "cgroup2"), None)
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if root and line.startswith("0::"):
            return Path(root + line.removeprefix("0::"))
    return None


def joining(group: Path) -> list[StrPath]:
    """A command prefix that moves into the group and then becomes the rest of the command."""
    return ["/bin/sh", "-c", 'echo 0 >"$0" && exec "$@"', group / "cgroup.procs"]


def destroy(group: Path) -> None:
    """Kill everything in the group and below it, and remove it."""
    if not group.exists():
        return

    def emptied() -> bool:
        (group / "cgroup.kill").write_text("1")
        return "populated 0" in (group / "cgroup.events").read_text()

    wait_until(emptied, f"the processes in {group} to end")
    for folder, _, _ in os.walk(group, topdown=False):
        os.rmdir(folder)
