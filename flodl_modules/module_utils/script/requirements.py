"""Reads what a script asks for: its requirements.txt, or else the uv.lock of its project.

What each line means is judged on the control node.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Iterator

from ..base.diffs import MASK
from ..base.files import digest
from ..base.findings import Refusal, refuse

NAME, PROJECT, LOCK = "requirements.txt", "pyproject.toml", "uv.lock"
CONSTRAINT = "--constrain "  # begins each line that came from a file of `-c`
LOCKED = "--uv-lock "  # begins the line that stands for a project, by its digest
LARGEST = 16 << 20
MOST_FILES = 64
_INCLUDE = re.compile(r"(?:-(r|c)\s*|--(r|c)(?:equirement|onstraint)[\s=]+)(\S.*)")
_LOGIN = re.compile(r"(?<=://)[^/\s\"']{1,4096}(?=@)")
_BY_VARIABLE = re.compile(r"([^:]*:)?\$\{\w+\}:?")


def read_requirements(*folders: Path) -> list[str]:
    """The lines of the file in the first folder that has one, and of those that it includes."""
    if project := project_in(*folders):
        return [LOCKED + digest(read_project(project))]
    queue = [(folder / NAME, "") for folder in folders if (folder / NAME).is_file()][:1]
    found = set()
    for file, kind in queue:
        for line in _lines(file):
            if include := _INCLUDE.fullmatch(line):
                other = Path(os.path.normpath(file.parent / include[3].strip("\"'")))
                entry = other, CONSTRAINT if "c" in include.group(1, 2) else ""
                queue += [entry] * (entry not in queue)
            else:
                found.add(line if line.startswith("-") else kind + line)
        if len(queue) > MOST_FILES:
            raise bad_requirement(f"{NAME} includes over {MOST_FILES} files", "Join them.")
    return sorted(found)


def project_in(*folders: Path) -> Path | None:
    """The first folder with a locked project, unless one of them has a requirements.txt."""
    if any((folder / NAME).is_file() for folder in folders):
        return None
    return next((one for one in folders if (one / LOCK).is_file() and (one / PROJECT).is_file()), None)


def read_project(folder: Path) -> dict[str, str]:
    return {name: _text(folder / name) for name in (PROJECT, LOCK)}


def _text(file: Path) -> str:
    """Without passwords in URLs, as it goes into records and results."""
    try:
        with file.open("rb") as stream:
            data = stream.read(LARGEST + 1)
        if len(data) > LARGEST:
            raise bad_requirement(f"{file} is larger than {LARGEST >> 20} MiB", "Shorten it.")
        text = data.decode(json.detect_encoding(data))  # Windows PowerShell's `>` writes UTF-16
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or "it is not text"
        raise bad_requirement(f"{file.name!r} cannot be read: {why}", "Correct the file.") from None
    return _LOGIN.sub(lambda login: login[0] if _BY_VARIABLE.fullmatch(login[0]) else MASK, text)


def _lines(file: Path) -> Iterator[str]:
    bare = (re.sub(r"(^|\s)#.*", "", line) for line in _text(file).splitlines())
    for line in "\n".join([*bare, ""]).replace("\\\n", " ").splitlines():
        if line.strip():
            yield line.strip()


def bad_requirement(why: str, fix: str) -> Refusal:
    return refuse("bad-requirement", f"The script's requirements cannot be met: {why}.", fix, permanent=True)
