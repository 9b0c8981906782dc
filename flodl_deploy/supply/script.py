"""What a torchrun script's environment must hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.install.release import SCRIPT_ENVIRONMENTS
from flodl_modules.module_utils.script.requirements import bad_requirement

from .requirements import TORCH, Needs
from .target import OWN_PYTHONS, STANDALONE, Target
from .wheels import companions


@dataclass(frozen=True)
class ScriptNeeds(Needs):
    wanted: tuple[str, ...] = ()

    @classmethod
    def of(cls, build: str, lines: Iterable[str], target: Target) -> ScriptNeeds:
        python = target.python if target.python in OWN_PYTHONS else STANDALONE
        markers = {**Target(target.os, target.machine, python).markers(), "extra": ""}
        wanted = {"numpy"}  # without it, torch warns at each import
        for need in filter(None, (_parse(line, markers) for line in lines)):
            if need.name != "torch":
                wanted.add(str(need))
            elif not any(need.specifier.contains(one) for one in (TORCH, f"{TORCH}+{build}")):
                fix = "Loosen it or drop it: the deploy chooses each host's build of torch."
                raise bad_requirement(f"they ask for {need}, and hosts get torch {TORCH}", fix)
        return cls(build, tuple(sorted(wanted)))

    @property
    def requirements(self) -> tuple[str, ...]:
        return self.wanted

    @property
    def imports(self) -> list[str]:
        """A companion from another build of torch installs well, and fails only here."""
        return ["torch.distributed.run", *companions(self.wanted)]

    @property
    def name(self) -> str:
        return f"{SCRIPT_ENVIRONMENTS}{self.build}-{digest([self.wanted, self.torch])[:8]}"


def _parse(line: str, markers: dict[str, str]) -> Requirement | None:
    """None where its marker is for other hosts."""
    with contextlib.suppress(ValueError, LookupError):
        need = Requirement(line)
        if need.marker and not need.marker.evaluate(markers):
            return None
        if not need.url:
            need.marker, need.name = None, canonicalize_name(need.name)
            return need
    shown = line.partition("://")[0][:100]  # a URL may hold a password
    fix = "Write a name and a version, and put a wheel of your own in deploy.wheels or deploy.index."
    raise bad_requirement(f"{shown!r} does not name a package on an index", fix)
