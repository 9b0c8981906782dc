"""Reads what a script asks for: its requirements.txt, or else the uv.lock of its project.

What each line means is judged on the control node.
"""

from __future__ import annotations

import base64
import json
import os
import re
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from ..base.diffs import hide_url_secrets
from ..base.files import digest
from ..base.findings import Refusal, refuse

NAME, PROJECT, LOCK = "requirements.txt", "pyproject.toml", "uv.lock"
CONSTRAINT = "--constrain "  # begins each line that came from a file of `-c`
LOCKED = "--uv-lock "  # begins the line that stands for a project, by its digest
FOLDER = "--folder "  # begins the line that stands for a package in a folder; see `local_packages`
LARGEST = 16 << 20
MOST_FILES = 64
_INCLUDE = re.compile(r"(?:-(r|c)\s*|--(r|c)(?:equirement|onstraint)[\s=]+)(\S.*)")
_PATH = re.compile(
    r"((?:-e|--editable)[\s=]*)?[\"']?(?:file:(?://)?)?([^\[#\"'\0]+)(\[[\w\s,.-]*])?[\"']?(?:#egg=\S*)?"
)
_LOCKED_PATH = re.compile(r'^source = \{ (?:editable|directory) = "([^"\0]+)" }', re.M)


def read_requirements(*folders: Path) -> list[str]:
    """The lines of the file in the first folder that has one, and of those that it includes."""
    if project := project_in(*folders):
        files = read_project(project)
        paths = sorted(set(_LOCKED_PATH.findall(files[LOCK])) - {"."})
        members = (FOLDER + json.dumps([one, "", None]) for one in paths if _is_package(project / one))
        return [LOCKED + digest(files), *members]
    queue = [(folder / NAME, "") for folder in folders if (folder / NAME).is_file()][:1]
    found = set()
    for file, kind in queue:
        for line in _lines(file):
            if line.startswith((FOLDER, LOCKED)):
                raise bad_requirement(f"they have the option {line.split()[0]!r}", "Remove it.")
            if include := _INCLUDE.fullmatch(line):
                other = Path(os.path.normpath(file.parent / include[3].strip("\"'")))
                entry = other, CONSTRAINT if "c" in include.group(1, 2) else ""
                queue += [entry] * (entry not in queue)
            elif not kind and (package := _package_line(queue[0][0].parent, line)):
                found.add(package)
            else:
                found.add(line if line.startswith("-") else kind + line)
        if len(queue) > MOST_FILES:
            raise bad_requirement(f"{NAME} includes over {MOST_FILES} files", "Join them.")
    return sorted(found)


def _package_line(base: Path, line: str) -> str | None:
    """For a line that names a package's folder. Its path starts at `base`, where pip would have run."""
    found = _PATH.fullmatch(line)
    if not (found and (found[1] or line.startswith(".") or "/" in line) and _is_package(base / found[2])):
        return None
    file = base / found[2] / PROJECT
    packed = base64.b64encode((_text(file) if file.is_file() else "").encode()).decode()
    return FOLDER + json.dumps([os.path.normpath(found[2]), found[3] or "", packed])


def _is_package(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (PROJECT, "setup.py"))


def local_packages(lines: Iterable[str]) -> list[tuple[str, str, str | None]]:
    """Each one's path, extras and pyproject.toml in base64, which is None for a locked project's."""
    return [tuple(json.loads(line[len(FOLDER) :])) for line in lines if line.startswith(FOLDER)]


def package_roots(lines: Iterable[str], folders: Sequence[Path]) -> list[Path]:
    """The folders from which those packages are imported."""
    base = project_in(*folders) or next((one for one in folders if (one / NAME).is_file()), folders[0])
    packages = (Path(os.path.normpath(base / path)) for path, _, _ in local_packages(lines))
    return [root for one in packages for root in (one / "src", one)]


def project_in(*folders: Path) -> Path | None:
    """The first folder with a locked project, unless one of them has a requirements.txt."""
    if any((folder / NAME).is_file() for folder in folders):
        return None
    return next((one for one in folders if (one / LOCK).is_file() and (one / PROJECT).is_file()), None)


def read_project(folder: Path) -> dict[str, str]:
    return {name: _text(folder / name) for name in (PROJECT, LOCK)}


def _text(file: Path) -> str:
    """Without the logins of URLs, which are refused. A query stays, as the download needs it."""
    try:
        with file.open("rb") as stream:
            data = stream.read(LARGEST + 1)
        if len(data) > LARGEST:
            raise bad_requirement(f"{file} is larger than {LARGEST >> 20} MiB", "Shorten it.")
        text = data.decode(json.detect_encoding(data))  # Windows PowerShell's `>` writes UTF-16
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or "it is not text"
        raise bad_requirement(f"{file.name!r} cannot be read: {why}", "Correct the file.") from None
    return hide_url_secrets(text, only_logins=True)


def _lines(file: Path) -> Iterator[str]:
    bare = (re.sub(r"(^|\s)#.*", "", line) for line in _text(file).splitlines())
    for line in "\n".join([*bare, ""]).replace("\\\n", " ").splitlines():
        if line.strip():
            yield line.strip()


def bad_requirement(why: str, fix: str) -> Refusal:
    return refuse("bad-requirement", f"The script's requirements cannot be met: {why}.", fix, permanent=True)
