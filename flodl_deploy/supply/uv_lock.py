"""Turns a project's pyproject.toml and uv.lock into the lines of a requirements.txt, with uv itself.

One path then gathers wheels for both kinds of file, and a host needs no TOML parser or internet.
"""

from __future__ import annotations

import os
import sys
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from flodl_modules.module_utils.base import commands
from flodl_modules.module_utils.script.requirements import (
    LOCK,
    NAME,
    PROJECT,
    bad_requirement,
    read_requirements,
)

from .target import OWN_PYTHONS

EXPORT_WAIT = 120.0
_AGAIN = "Run `uv lock`, and deploy both files."


@dataclass(frozen=True)
class Project:
    lines: Sequence[str] = ()
    pythons: Sequence[str] = OWN_PYTHONS  # those that it is locked for
    declared: Sequence[str] = ()  # its own dependencies, as pyproject.toml has them

    @classmethod
    def of(cls, files: Mapping[str, str], extras: Sequence[str]) -> Project:
        """What `uv sync --no-dev` would install with these extras, without the project itself."""
        exported = _export(files, extras)
        try:
            project, lock = tomllib.loads(files[PROJECT]).get("project", {}), tomllib.loads(files[LOCK])
            declared = [Requirement(line) for line in project.get("dependencies", ())]
            for extra in extras:
                declared += map(Requirement, project.get("optional-dependencies", {}).get(extra, ()))
            python = SpecifierSet(lock.get("requires-python", ""))
        except (ValueError, TypeError, AttributeError) as error:
            raise bad_requirement(f"{PROJECT} or {LOCK} is malformed: {error}", _AGAIN) from None
        packages = lock.get("package", [])
        for need in declared:
            versions = [one.get("version") for one in packages if one["name"] == canonicalize_name(need.name)]
            fits = any(one is None or need.specifier.contains(one, prereleases=True) for one in versions)
            if not fits and (versions or not need.marker):  # uv leaves out what no environment needs
                raise bad_requirement(
                    f"{PROJECT} asks for {need.name}{need.specifier}, which {LOCK} lacks", _AGAIN
                )
        names = {line.partition("==")[0] for line in exported}
        sources = {one["source"].get("registry", "") for one in packages if one["name"] in names}
        lines = [
            *exported,
            *(f"--extra-index-url {url}" for url in sorted(sources) if url.startswith("http")),
        ]
        torches = [Version(Version(one["version"]).public) for one in packages if one["name"] == "torch"]
        if torches and "torch" not in names:  # it is in an extra or a group, and every host gets a torch
            lines.append(f"torch=={max(torches)}")
        pythons = [one for one in OWN_PYTHONS if any(f"{one}.{patch}" in python for patch in range(30))]
        if not pythons:
            fix = f"Let requires-python allow one of {', '.join(OWN_PYTHONS)}."
            raise bad_requirement(f"{LOCK} is for Python {python}", fix)
        local = {one["name"] for one in packages if one["source"].keys() & {"editable", "directory"}}
        return cls(
            lines, pythons, [str(need) for need in declared if canonicalize_name(need.name) not in local]
        )


def _export(files: Mapping[str, str], extras: Sequence[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        for name in (PROJECT, LOCK):
            Path(scratch, name).write_text(files[name], encoding="utf-8")
        command = [sys.executable, "-m", "uv", "export", "--frozen", "--offline", "--no-config", "--no-cache"]
        command += ["--no-dev", "--no-emit-project", "--quiet", "--color=never", f"--output-file={NAME}"]
        command += [f"--extra={extra}" for extra in extras]
        env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        ended = commands.run(command, stall=EXPORT_WAIT, env=env, cwd=Path(scratch))
        if not ended.ok:
            said = " ".join(ended.output.replace(f"{scratch}/", "").split())[:600]
            raise bad_requirement(f"uv cannot export {LOCK}: {said}", f"{_AGAIN} Check deploy.extras.")
        return read_requirements(Path(scratch))
