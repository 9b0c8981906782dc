"""The process that holds a bed's RAM disk and network, in namespaces of its own.

It takes the bed down when its standard input yields a line or closes. So nothing is left behind
even when the test run is killed outright, and the machine's own mount table never changes.
"""

import shutil
import sys
from pathlib import Path

from . import cgroups
from .process import capture

RAM_LIMIT = "18G"


def keep(folder: Path, group: Path) -> None:
    ram = folder / "ram"
    try:
        group.mkdir()
        ram.mkdir()
        capture(["mount", "-t", "tmpfs", "-o", f"size={RAM_LIMIT},mode=755", "bed", ram])
        print("ready", flush=True)
        sys.stdin.readline()
    finally:
        cgroups.destroy(group)
        if ram.is_mount():
            capture(["umount", "--lazy", ram])
        shutil.rmtree(folder)


if __name__ == "__main__":
    keep(Path(sys.argv[1]), Path(sys.argv[2]))
