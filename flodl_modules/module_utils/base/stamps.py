"""The size and time of each file in a folder, so that a lost or altered one shows with nothing read."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Dict, List

# By folder, then by name. Times are whole seconds, which is all that an image or a tar file keeps.
Stamps = Dict[str, Dict[str, List[int]]]


def stamp(file: Path) -> list[int]:
    """For a file that has a hash to fall back on."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def take_stamps(root: Path) -> Stamps:
    """Python's bytecode is left out, as it comes and goes."""
    stamps = {}
    for parent, children, files in os.walk(root):
        children[:] = [child for child in children if child != "__pycache__"]
        found = {name: os.lstat(os.path.join(parent, name)) for name in files}
        stamps[os.path.relpath(parent, root)] = {
            name: [status.st_size, int(status.st_mtime)] for name, status in found.items()
        }
    return stamps


def damage(root: Path, stamps: Stamps) -> list[str]:
    """Each file that is no longer as it was, in words. A file that was added is none of our business."""
    faults = []
    for folder, files in stamps.items():
        prefix = f"{root}/{folder}/"  # plain strings: an environment with torch has 15,000 files
        for name, (size, time) in files.items():
            try:
                status = os.lstat(prefix + name)
            except (FileNotFoundError, NotADirectoryError):
                fault = "is missing"
            else:
                if status.st_size == size and int(status.st_mtime) == time:
                    continue
                fault = "is truncated" if status.st_size < size else "was changed"
            faults.append(f"{os.path.normpath(os.path.join(folder, name))} {fault}")
    return faults
