"""Packages in a script's own folders, as from `-e .`. Ranks import them in place, and need what they need."""

from __future__ import annotations

import base64
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from flodl_modules.module_utils.base.findings import WARNING, Finding
from flodl_modules.module_utils.script.requirements import FOLDER, PROJECT, bad_requirement, local_packages

_EXPORTED = re.compile(r"(?:-e )?(?:file://)?([./].*?)(?: ;.*)?")  # as `uv export` names a folder


def with_their_needs(lines: Iterable[str]) -> tuple[list[str], list[Finding]]:
    """The lines with each such package replaced by its dependencies, and warnings of unknown ones."""
    lines, warnings = list(lines), []
    packages = local_packages(lines)
    paths = {path for path, _, _ in packages}
    kept = [
        line
        for line in lines
        if not (
            line.startswith(FOLDER)
            or ((one := _EXPORTED.fullmatch(line)) and os.path.normpath(one[1]) in paths)
        )
    ]
    projects, asked = {}, []
    try:
        for path, extras, packed in packages:
            if packed is None:  # a lock has its dependencies
                continue
            project = tomllib.loads(base64.b64decode(packed).decode()).get("project", {})
            if "name" in project:
                projects[canonicalize_name(project["name"])] = project
                asked.append(project["name"] + extras)
            if "name" not in project or "dependencies" in project.get("dynamic", ()):
                cause = f"The package in {path!r} lists no dependencies in a {PROJECT}, so it gets none."
                fix = "List them in requirements.txt, if it lacks any."
                warnings.append(Finding("dependencies-unknown", cause, fix, WARNING))
        return list(_expanded([*kept, *asked], projects, set())), warnings
    except (ValueError, TypeError, AttributeError) as error:
        raise bad_requirement(f"a {PROJECT} is malformed: {error}", "Correct it.") from None


def _expanded(lines: Iterable[str], projects: Mapping[Any, Any], seen: set[tuple[str, str]]) -> Iterator[str]:
    """Packages may need each other, and one extra may name another."""
    for line in lines:
        name = canonicalize_name(re.split(r"[^\w.-]", line.strip())[0])
        if name not in projects:
            yield line
            continue
        groups = {
            "": projects[name].get("dependencies", ()),
            **projects[name].get("optional-dependencies", {}),
        }
        groups = {canonicalize_name(extra): needs for extra, needs in groups.items()}
        for extra in map(canonicalize_name, ("", *sorted(Requirement(line).extras))):
            if extra not in groups and "optional-dependencies" not in projects[name].get("dynamic", ()):
                raise bad_requirement(f"the {PROJECT} of {name} has no extra {extra!r}", "Correct its name.")
            if (name, extra) not in seen:
                seen.add((name, extra))
                yield from _expanded(groups.get(extra, ()), projects, seen)
