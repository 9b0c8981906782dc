"""Examines a host's cards, and weighs what is found by whether the job uses the card.

It asks `nvidia-smi` and sysfs, not NVML or DCGM: hosts have only the standard library, and a call that hangs
in the driver must be in a process that we can abandon.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ...base.findings import ERROR, NOTICE, WARNING, Finding
from ...base.looks import Seen
from ...base.request import Request
from ..gpus.detection import needed_vendors
from ..gpus.devices import DEVICE_VENDORS
from ..gpus.gpu import Gpu
from .amd import AmdHealth
from .kernel_log import Entry, read_journal
from .nvidia import NvidiaHealth


def key_of(gpu: Gpu) -> str:
    return f"{gpu.vendor} {gpu.index}"


def look_at_cards(
    request: Request, gpus: Sequence[Gpu], log: Sequence[Entry] | None, *, faults_only: bool = False
) -> Seen:
    """Its facts are each card's findings, by `key_of`. Its findings are those of no listed card.

    `log` is None where the caller could not read the kernel's own.
    """
    root, seen = Path(request.root), Seen()
    log = read_journal(request.timeout / 4) if log is None else log
    if log is None:
        cause = "The kernel's log cannot be read, so the drivers' reports of failures are not checked."
        fix = (
            "Add the service's user to the group systemd-journal, or set the sysctl kernel.dmesg_restrict=0."
        )
        seen.findings.append(Finding("health-unchecked", cause, fix, NOTICE))
    vendors: dict[str, AmdHealth | NvidiaHealth] = {"amd": AmdHealth(root, log or ())}
    unchecked: list[Finding] = []
    if theirs := [gpu for gpu in gpus if gpu.vendor == "nvidia"]:
        vendors["nvidia"] = nvidia = NvidiaHealth(root, theirs, log or (), links=not faults_only)
        unchecked = nvidia.unchecked
        seen.findings += nvidia.unstarted()
    for gpu in gpus:
        health = vendors[gpu.vendor]
        found = health.faults(gpu) + ([] if faults_only else health.slowdowns(gpu, request.cluster))
        seen.facts[key_of(gpu)] = [finding.to_json() for finding in found]
    seen.findings += sorted(unchecked, key=str)
    return seen


def usable_by_job(gpus: Sequence[Gpu], request: Request) -> list[Gpu]:
    """The cards that a training host uses, or from which a pipeline's nodes get theirs."""
    vendors = needed_vendors(request)
    offered = [gpu for gpu in gpus if gpu.offered]
    if request.training or request.script:  # one build of torch drives one vendor's
        wanted = [gpu for gpu in offered if gpu.vendor in vendors]
        return [gpu for gpu in wanted if gpu.vendor == "nvidia"] or wanted
    return [gpu for gpu in offered if gpu.vendor in vendors or (request.any_device and not gpu.unified)]


def weigh_cards(gpus: Sequence[Gpu], seen: Seen, request: Request) -> list[Finding]:
    """Only a card that the job needs has errors. A sick one that the nodes can do without is not offered."""
    found = {key_of(gpu): list(map(Finding.from_json, seen.facts.get(key_of(gpu), ()))) for gpu in gpus}
    usable = usable_by_job(gpus, request)
    sick = [gpu for gpu in usable if any(one.severity == ERROR for one in found[key_of(gpu)])]
    busy = [gpu for gpu in usable if any(one.code == "gpu-busy" for one in found[key_of(gpu)])]
    weighed = []
    for gpu in gpus:
        needed = gpu in usable and not _can_spare(gpu, usable, sick, request)
        if gpu in sick and not needed:
            gpu.offered = False
        for finding in found[key_of(gpu)]:
            avoided = finding.code == "gpu-busy" and _can_spare(gpu, usable, sick + busy, request)
            if finding.severity == ERROR and not needed:
                finding = replace(finding, severity=WARNING)
            elif finding.severity == WARNING and (avoided or gpu not in usable):
                finding = replace(finding, severity=NOTICE)
            weighed.append(finding)
    unchecked = [one if usable else replace(one, severity=NOTICE) for one in seen.findings]
    return list(dict.fromkeys([*weighed, *unchecked]))


def _can_spare(gpu: Gpu, usable: Sequence[Gpu], unfit: Sequence[Gpu], request: Request) -> bool:
    """Whether every node has a card of that vendor without those that are unfit."""
    if request.training or request.script:
        return False
    asked = [device for devices in request.node_devices.values() for device in devices]
    need = sum(DEVICE_VENDORS.get(device) == gpu.vendor for device in asked) + request.any_device
    return sum(one.vendor == gpu.vendor and one not in unfit for one in usable) >= need
