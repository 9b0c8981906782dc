"""Whether a libtorch build suits the offered GPUs and their driver."""

from __future__ import annotations

from typing import Any, Sequence

from ..base.findings import ERROR, WARNING, Finding
from ..base.looks import listed
from ..base.request import Request
from .gpus.gpu import VENDOR_NAMES, Gpu
from .variants import (
    GFX_OVERRIDES,
    coverage,
    covering,
    driver_needed,
    driver_suffices,
    variant_named,
    vendor_of,
    version_of,
)


def judge_libtorch(
    info: dict[str, Any] | None, gpus: Sequence[Gpu], system: dict[str, Any], request: Request
) -> list[Finding]:
    """Adds `archs_match` to the installed build's report."""
    offered = [] if request.cpu else [gpu for gpu in gpus if gpu.offered and gpu.vendor != "apple"]
    machine, findings = system.get("machine", ""), []
    if info is not None:
        archs = info.get("kernels")
        info["archs_match"] = [
            {"gpu": gpu.index, "covered": bool(coverage(archs or "", gpu))} for gpu in gpus
        ]
        if archs:
            lenient = request.libtorch_wanted == "cpu"
            findings += _against(
                info["path"], info["vendor"], archs, info.get("cuda"), offered, machine, lenient
            )
    if request.libtorch_wanted:
        known = {finding.code for finding in findings}
        findings += [
            one for one in _wanted(request.libtorch_wanted, info, offered, system) if one.code not in known
        ]
    return findings


def _wanted(name: str, info: dict[str, Any] | None, gpus: list[Gpu], system: dict[str, Any]) -> list[Finding]:
    """`join.libtorch` against the table, so that a hopeless choice shows before any download."""
    machine = system.get("machine", "")
    if name == "auto":
        if info is not None:
            return []
        gpus = [gpu for gpu in gpus if gpu.vendor == "nvidia"] or gpus
        variant = covering(gpus, machine) if gpus else variant_named("cpu")
        if variant is None:
            cause = f"`libtorch: auto` finds no download for {listed(gpus)}."
            return [Finding("libtorch-gpu-not-covered", cause, _remedy(gpus, machine))]
    else:
        variant = variant_named(name)
    if variant is None or (info and info["path"].rpartition("/")[2] == variant.folder):
        return []
    vendor, archs = vendor_of(variant.folder) or "", variant.archs_on(machine)
    findings = _against(variant.name, vendor, archs, variant.cuda, gpus, machine, vendor == "cpu")
    active = f"{info['path']} is active" if info else "none is active"
    cause = f"`libtorch: {name}` means {variant.name} on this host, and {active}."
    findings.append(Finding("libtorch-not-wanted", cause, f"Install and activate {variant.name}.", WARNING))
    if system.get("libc") and version_of(system["libc"]) < version_of(variant.glibc):
        cause = f"libtorch {variant.name} needs glibc {variant.glibc}; this host has {system['libc']}."
        findings.append(Finding("libtorch-glibc", cause, "Use a newer distribution."))
    return findings


def _against(
    name: str, vendor: str, archs: str, cuda: str | None, gpus: list[Gpu], machine: str, lenient: bool
) -> list[Finding]:
    own = [gpu for gpu in gpus if gpu.vendor == vendor]
    others = [gpu for gpu in gpus if gpu.vendor != vendor]
    findings = []
    if others:
        kind = f"{VENDOR_NAMES[vendor]} GPUs" if vendor in VENDOR_NAMES else "the CPU"
        cause = f"libtorch {name} is built for {kind}, and cannot use {listed(others)}."
        fix = "Leave them out with `devices`." if own else _remedy(others, machine)
        findings.append(Finding("libtorch-gpu-not-covered", cause, fix, WARNING if own or lenient else ERROR))
    uncovered = [gpu for gpu in own if not coverage(archs, gpu)]
    if uncovered:
        claims = {gpu.runs_as for gpu in uncovered} - {None}
        override = f", overridden to {listed(claims)}" if claims else ""
        cause = f"libtorch {name} has no kernels for {listed(uncovered)}{override}. It has: {archs}."
        findings.append(Finding("libtorch-gpu-not-covered", cause, _remedy(own, machine, name)))
    ptx = any(coverage(archs, gpu) == "ptx" for gpu in own)
    driver = next((gpu.driver for gpu in own if gpu.driver), None)
    if vendor == "nvidia" and cuda and driver and not driver_suffices(driver, cuda, ptx=ptx):
        why = " to compile its PTX" if ptx else ""
        cause = (
            f"The NVIDIA driver is {driver}; libtorch {name} (CUDA {cuda}) needs "
            f"{driver_needed(cuda, ptx=ptx)} or newer{why}."
        )
        findings.append(Finding("driver-too-old", cause, "Upgrade the driver, then reboot."))
    return findings


def _remedy(gpus: list[Gpu], machine: str, installed: str = "") -> str:
    variant = covering(gpus, machine)
    if variant and installed.rpartition("/")[2] == variant.folder:
        return (
            f"The 2.10 download of {variant.name} covers it: install that, and correct archs= in its .arch."
        )
    if variant:
        return f"Use {variant.name}, which covers {listed(gpus)}."
    overrides = {GFX_OVERRIDES.get(gpu.arch) for gpu in gpus if not covering([gpu], machine)}
    if len(overrides) == 1 and None not in overrides and all(gpu.arch.startswith("gfx103") for gpu in gpus):
        return f"Set HSA_OVERRIDE_GFX_VERSION={overrides.pop()} in `env`, with a ROCm variant."
    if any(gpu.vendor != "nvidia" for gpu in gpus):
        return f"No download covers {listed(gpus)}. Leave out what is not covered with `devices`."
    archs = ";".join(dict.fromkeys(f"{gpu.arch[3:-1]}.{gpu.arch[-1]}" for gpu in gpus))
    which = "both" if len(gpus) == 2 else "all" if len(gpus) > 2 else "it"
    return f'No build covers {which}: narrow `devices`, or run `fdl libtorch build --archs "{archs}"`.'
