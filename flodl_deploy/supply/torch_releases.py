"""Which release and build of torch a script's requirements give a host.

This only chooses. The installed torch says which GPUs it drives, as a user's own build is in no table.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.script.requirements import bad_requirement
from flodl_modules.module_utils.system.torch_builds import BUILDS, best_build, build_named, described, remedy

from .target import Target

TORCH = "2.13.0"
OLDEST = Version("2.4")  # of those whose torchrun takes our options and whose wheels take numpy 2
# The last release of each series, and its builds for GPUs, best first. PyPI has the first for Linux.
# ROCm's from 7.14 on are left out: they need AMD's package `rocm`, which is published as source only.
_RELEASES = {
    "2.15.0": "cu132 cu134 xpu",
    "2.14.1": "cu130 cu126 cu132 rocm7.2 xpu",
    TORCH: "cu130 cu126 cu129 cu132 rocm7.2 rocm7.1 xpu",
    "2.12.1": "cu130 cu126 cu129 cu132 rocm7.2 rocm7.1 xpu",
    "2.12.0": "cu130 cu126 cu132 rocm7.2 rocm7.1 xpu",  # which differs from its series' last
    "2.11.0": "cu130 cu126 cu128 cu129 rocm7.2 rocm7.1 xpu",
    "2.10.0": "cu128 cu126 cu130 cu129 rocm7.1 rocm7.0 xpu",
    "2.9.1": "cu128 cu126 cu130 cu129 rocm6.4 rocm6.3 xpu",
    "2.8.0": "cu128 cu126 cu129 rocm6.4 rocm6.3 xpu",
    "2.7.1": "cu126 cu128 cu118 rocm6.3 rocm6.2.4 xpu",
    "2.6.0": "cu124 cu126 cu118 rocm6.2.4 rocm6.1 xpu",
    "2.5.1": "cu124 cu121 cu118 rocm6.2 rocm6.1",
    "2.4.1": "cu121 cu124 cu118 rocm6.1 rocm6.0",
}
# The one CUDA build that these series have for aarch64. From 2.9 on, there is every one.
_ON_AARCH64: dict[tuple[int, ...], str] = {(2, 8): "cu129", (2, 7): "cu128", (2, 6): "cu126"}
_CU128_HAS_VOLTA = ((2, 8), (2, 9), (2, 10))


@dataclass(frozen=True)
class TorchRelease:
    version: str = TORCH
    pinned: str | None = None  # the build that a requirement names after its `+`

    @classmethod
    def allowed_by(cls, needs: Sequence[Requirement]) -> TorchRelease:
        """Ours if these requirements allow it, else the newest that they name, or the nearest to ours."""
        specifiers = [one for need in needs for one in need.specifier]
        named = []
        for one in (one for one in specifiers if one.operator in ("==", "===", ">=", "~=")):
            with contextlib.suppress(InvalidVersion):
                version = Version(one.version.removesuffix(".*"))
                named.append(Version(re.sub(r"^\d+\.\d+(?=$|\+)", r"\g<0>.0", str(version))))
        ours, known = Version(TORCH), sorted(map(Version, _RELEASES))
        others = sorted({*named, *(one for one in known if one < ours)}, reverse=True)
        allowed = SpecifierSet(",".join(map(str, specifiers)), prereleases=True)
        found = next((one for one in (ours, *others, *known) if allowed.contains(str(one))), None)
        asked = " and ".join(map(str, needs))
        if found is None or found < OLDEST:
            fix = "Change it, or use an environment of yours with deploy.python and deploy.launcher."
            raise bad_requirement(f"they ask for {asked}, and no torch from {OLDEST} on is that", fix)
        if found.local and not build_named(found.local):
            fix = "Pin one of PyTorch's builds, or use an environment of yours with deploy.python."
            raise bad_requirement(f"they ask for {asked}, and {found.local} is no build that we know", fix)
        return cls(found.public, found.local)

    @property
    def _series(self) -> tuple[int, ...]:
        return Version(self.version).release[:2]

    @property
    def builds(self) -> list[str]:
        """A series that is newer than the table is taken to have the builds of the newest there."""
        nearest = (names for last, names in _RELEASES.items() if Version(last).release[:2] <= self._series)
        return ["cpu", *(_RELEASES.get(self.version) or next(nearest)).split(), "mps"]

    def has_wheels_for(self, python: str) -> bool:
        newest = "3.12" if self._series < (2, 6) else "3.13" if self._series < (2, 9) else "3.14"
        return ("3.10" if self._series < (2, 15) else "3.11") <= python <= newest

    def on_pypi(self, target: Target) -> str:
        """The build that PyPI's wheel is."""
        has_cuda = target.os == "linux" and (target.machine == "x86_64" or self._series >= (2, 11))
        return self.builds[1] if has_cuda else "cpu"

    def choose(
        self, named: str | None, gpus: Sequence[Mapping[str, Any]], preferred: Sequence[str] = ()
    ) -> str:
        """The build for these GPUs. `named` is that of join.libtorch, or an image's variant."""
        if self.pinned and named not in (None, "cpu", self.pinned):
            fix = f"Drop +{self.pinned}, or let join.libtorch and deploy.image.variants name no other."
            raise bad_requirement(
                f"they pin torch {self.version}+{self.pinned}, and the file asks for {named}", fix
            )
        if named and not self.pinned and named not in self.builds:
            fix = f"Let join.libtorch and deploy.image.variants choose among {', '.join(self.builds)}."
            raise bad_requirement(f"they give torch {self.version}, which has no build {named}", fix)
        only = self.pinned or named
        liked = [name for name in preferred if name in self.builds and gpus]
        if build := self._first_that_drives([only] if only else [*liked, *self.builds], gpus):
            return build
        other = self._first_that_drives(self.builds, gpus)
        if only:
            cause = f"torch {self.version}+{only} cannot drive {described(gpus)}."
        else:
            cause = f"No one build of torch {self.version} drives {described(gpus)}."
        if other:
            fix = f"{other} would. " + (
                f"Drop +{only} from the pin." if self.pinned else "Unset join.libtorch."
            )
        else:
            fix = f"torch {TORCH} would: loosen the pin." if best_build(BUILDS, gpus) else remedy(gpus)
        raise refuse("no-torch-build", cause, fix, permanent=True)

    def _first_that_drives(self, names: Sequence[str], gpus: Sequence[Mapping[str, Any]]) -> str | None:
        fitting = (name for name in names if best_build([name], gpus))
        return next((name for name in fitting if not any(self._lacks(name, gpu) for gpu in gpus)), None)

    def _lacks(self, build: str, gpu: Mapping[str, Any]) -> bool:
        """Whether this release's build lacks a GPU that other releases' builds of that name drive."""
        if gpu.get("machine") == "aarch64":
            return self._series < (2, 9) and build != _ON_AARCH64.get(self._series)
        return build == "cu128" and gpu["arch"] == "sm_70" and self._series not in _CU128_HAS_VOLTA
