"""Reads a requirements.txt. What each line means is judged on the control node."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Iterator

from ..base.findings import Refusal, refuse

NAME = "requirements.txt"
LARGEST = 256 << 10
MOST_FILES = 16
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(\S.*)")


def read_requirements(*folders: Path) -> list[str]:
    """The lines of the file in the first folder that has one, and of those that it includes."""
    queue = [folder / NAME for folder in folders if (folder / NAME).is_file()][:1]
    found = set()
    for file in queue:
        for line in _lines(file):
            include = _INCLUDE.fullmatch(line)
            if include is None and (option := re.search(r"(?:^|\s)(--[\w-]{0,40}|-.?)", line)):
                fix = "Keep only requirements and -r there. deploy.index and deploy.wheels name sources."
                raise bad_requirement(f"{file.name} has the option {option[1]!r}", fix)
            if include is None:
                found.add(line)
            elif (other := Path(os.path.normpath(file.parent / include[1]))) not in queue:
                queue.append(other)
        if len(queue) > MOST_FILES:
            raise bad_requirement(f"{NAME} includes over {MOST_FILES} files", "Join them.")
    return sorted(found)


def _lines(file: Path) -> Iterator[str]:
    try:
        with file.open("rb") as stream:
            data = stream.read(LARGEST + 1)
        text = data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or "it is not text"
        raise bad_requirement(f"{file.name!r} cannot be read: {why}", "Correct the file.") from None
    if len(data) > LARGEST:
        raise bad_requirement(f"{file} is larger than {LARGEST >> 10} KiB", "Shorten it.")
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        if line := re.sub(r"(^|\s)#.*", "", line).strip():
            yield line


def bad_requirement(why: str, fix: str) -> Refusal:
    return refuse("bad-requirement", f"The script's requirements cannot be met: {why}.", fix, permanent=True)
