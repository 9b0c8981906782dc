"""Judges an environment that a host already has, `deploy.python`, against what the script asks for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import WARNING, Finding, Refusal, refuse
from flodl_modules.module_utils.system.variants import version_of

from ..config import Cluster
from .requirement_lines import OF_PYPIS_TORCH, parse_requirement
from .target import Target
from .torch_releases import OLDEST


def check_own_python(
    cluster: Cluster, facts: Mapping[str, Any], lines: Iterable[str], target: Target
) -> list[Finding]:
    """Refuses an environment in which the job cannot start. Returns warnings.

    `facts` are those of `describe_python`, and `lines` those of the script's own files.
    """
    path, torch = facts["path"], facts["torch"]
    if not cluster.launcher and (not torch or version_of(torch["version"]) < OLDEST.release):
        has = f"torch {torch['version']}" if torch else "no torch"
        fix = f"Install torch {OLDEST} or newer there, or start the script with deploy.launcher."
        raise refuse("python-unusable", f"{path} has {has}.", fix)
    python = ".".join(facts["version"].split(".")[:2])
    markers = {**replace(target, python=python).markers(), "python_full_version": facts["version"]}
    installed: dict[str, str] = {canonicalize_name(name): one for name, one in facts["packages"].items()}
    required = list(filter(None, (parse_requirement(line, markers) for line in cluster.requirements)))
    listed: list[Requirement] = []
    for line in lines:
        with contextlib.suppress(Refusal):  # options, paths and URLs say how to install, which we do not
            listed += filter(None, [parse_requirement(line, markers)])
    listed = [need for need in listed if not OF_PYPIS_TORCH.fullmatch(str(need))]

    def unmet(needs: Iterable[Requirement]) -> list[str]:
        return [
            f"{need} (it has {installed.get(need.name, 'none')})"
            for need in needs
            if not _is_met(need, installed.get(need.name))
        ]

    if lacking := unmet([*required, *(need for need in listed if need.name not in installed)]):
        fix = "Install that there, or remove it from the requirements. A deploy never changes deploy.python."
        raise refuse("python-unusable", f"{path} lacks {some(lacking)}.", fix)
    if differing := unmet(listed):
        cause = f"{path} differs from the script's requirements in {some(differing)}."
        return [Finding("python-differs", cause, "Make the two agree.", WARNING)]
    return []


def _is_met(need: Requirement, version: str | None) -> bool:
    try:
        return version is not None and need.specifier.contains(Version(version), prereleases=True)
    except (ValueError, TypeError):  # a distribution's own numbering
        return not need.specifier
