"""Which variant suits this host, and whether an installed one loads. The rules are the probe's."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ..base import commands
from ..base.account import Account, service_account
from ..base.findings import ERROR, Finding, Refusal, refuse
from ..base.looks import Look, Seen, is_mac, listed, quoted, take
from ..base.request import MAX_TIMEOUT, Request
from ..system.gpus.detection import look_at_gpus
from ..system.gpus.gpu import Gpu
from ..system.hardware import glibc_version
from ..system.variants import VARIANTS, Variant, coverage, judge_libtorch, vendor_of
from .checks import look_at_libtorch
from .store import Libtorch, libtorch_environment

_LOAD = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1]); os._exit(0)"
_memories: list[dict[str, Seen]] = []


class Unusable(Refusal):
    """The variant's files do not load, whatever the GPUs."""


@contextlib.contextmanager
def looking_once() -> Iterator[None]:
    """For work that changes nothing: within it, the same look at the GPUs or at a variant is made once."""
    _memories.append({})
    try:
        yield
    finally:
        _memories.pop()


def _take(look: Look, request: Request, account: Account) -> Seen:
    memory, key = _memories[-1] if _memories else {}, repr((look.overdue, request, account))
    if key not in memory:
        memory[key] = take(look, request, account)
    return memory[key]


def find_gpus(
    devices: Sequence[int] | None, env: Mapping[str, str], timeout: float, *, script: bool = False
) -> list[Gpu]:
    """This user's GPUs. A broken driver is refused, so that it never passes for a host without one."""
    account = service_account(None)
    request = Request(
        devices=devices, env=env, timeout=min(timeout, MAX_TIMEOUT), training=not script, script=script
    )
    cause = f"The GPU driver gave no answer in {request.timeout:g} s."
    hung = Finding("gpu-driver-hung", cause, "Read `dmesg` for driver faults, and reboot.")
    seen = _take(Look(partial(look_at_gpus, request, account.name), hung), request, account)
    if faults := [one for one in _errors(seen.findings) if one.code != "gpu-missing"]:
        raise Refusal(faults)
    return [Gpu.from_json(gpu) for gpu in seen.facts["gpus"]]


@dataclass(frozen=True)
class Judge:
    gpus: Sequence[Gpu]
    env: Mapping[str, str]
    timeout: float
    from_wheel: bool

    @property
    def offered(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.offered and gpu.vendor != "apple"]

    def choose(self) -> tuple[Variant, str]:
        """What `auto` means here, and why."""
        cards = [gpu for gpu in self.offered if gpu.vendor == "nvidia"] or self.offered
        vendor = cards[0].vendor if cards else "cpu"
        passed_over, objections = "", []
        for variant in (one for one in VARIANTS if vendor_of(one.folder) == vendor):
            against = self.objections(variant)
            if not against and not cards:
                return variant, f"auto chose {variant.name}: this host offers no NVIDIA or AMD GPU."
            if not against:
                driver = f", and driver {cards[0].driver} runs it" if cards[0].driver else ""
                return variant, f"auto chose {variant.name}: it covers {listed(cards)}{driver}.{passed_over}"
            passed_over += f" {against[0].cause}"
            if all(coverage(variant.archs_on(platform.machine()), gpu) for gpu in cards):
                objections = against
        raise Refusal(objections or self._against(None, "auto"), permanent=True)

    def objections(self, variant: Variant) -> list[Finding]:
        """What is known against a download before it is made."""
        if is_mac() and vendor_of(variant.folder) != "cpu":
            return [Finding("unsupported-platform", f"macOS has no libtorch {variant.name}.", "Use cpu.")]
        return self._against(None, variant.name)

    def examine(self, name: str, folder: Path) -> Libtorch:
        """Refuses a variant that does not link, or has no kernels for the offered GPUs."""
        account = service_account(None)
        request = Request(libtorch_path=str(folder), env=self.env, timeout=min(self.timeout, MAX_TIMEOUT))
        cause = f"libtorch in {folder} gave no answer in {request.timeout:g} s."
        late = Finding("stalled", cause, "Check that disk, or raise deploy.stall_timeout.")
        seen = _take(Look(partial(look_at_libtorch, request, account, folder), late), request, account)
        if late in seen.findings:
            raise Refusal([late])
        if faults := [one for one in _errors(seen.findings) if one.code != "libtorch-archs-unknown"]:
            raise Unusable(faults, permanent=True)
        info = {**seen.facts["libtorch"], "path": name}
        if unfit := self._against(info, "cpu" if info["vendor"] == "cpu" else None):
            raise Refusal(unfit, permanent=True)
        return Libtorch.at(name, folder, info["vendor"])

    def load(self, libtorch: Libtorch, source: str) -> None:
        """Load it as a program would. Unlike linking, this runs its initialisers."""
        inherited = {**os.environ, **self.env}
        library = libtorch.folder / "lib" / ("libtorch.dylib" if is_mac() else "libtorch.so")
        command = [sys.executable, "-I", "-S", "-c", _LOAD, str(library)]
        env = {**inherited, **libtorch_environment(libtorch, inherited)}
        ended = commands.run(command, stall=self.timeout, env=env)
        if not ended.ok:
            how = f"signal {-ended.status}" if ended.status < 0 else quoted(ended.output.rpartition("\n")[2])
            fix = "Check that this build is for this host's processor and system."
            cause = f"libtorch from {source} does not load: {how}."
            raise refuse("libtorch-unloadable", cause, fix, permanent=True)

    def _against(self, info: dict[str, Any] | None, wanted: str | None) -> list[Finding]:
        # The table's glibc floors are those of the zips.
        system = {"machine": platform.machine(), "libc": None if self.from_wheel or info else glibc_version()}
        return _errors(judge_libtorch(info, self.gpus, system, Request(libtorch_wanted=wanted)))


def _errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == ERROR]
