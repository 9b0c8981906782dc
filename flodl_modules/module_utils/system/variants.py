"""floDl's libtorch variants, and whether one suits the offered GPUs and their driver."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Sequence

from ..base.findings import ERROR, WARNING, Finding
from ..base.looks import listed
from ..base.request import Request
from .gpus.gpu import VENDOR_NAMES, Gpu

# The oldest Linux driver for each major version of CUDA, and the driver that each toolkit came with.
DRIVER_FLOORS = {11: "450.80.02", 12: "525.60.13", 13: "580"}
TOOLKIT_DRIVERS = {
    "11.8": "520", "12.0": "525", "12.1": "530", "12.2": "535", "12.3": "545", "12.4": "550", "12.5": "555",
    "12.6": "560", "12.8": "570", "12.9": "575", "13.0": "580", "13.1": "590",
}  # fmt: skip

# RDNA 2 chips share one instruction set. No other override is safe enough to suggest.
RDNA2 = {f"gfx103{step}" for step in "0123456"}

# PyTorch also compiles for gfx900, gfx906 and lately gfx1103, but ROCm's matrix products do not run there.
ROCM_ARCHS = "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201"
# A Jetson of these capabilities runs only kernels that were compiled for that very one.
JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))


@dataclass(frozen=True)
class Variant:
    name: str
    folder: str
    aliases: tuple[str, ...] = ()
    cuda: str | None = None
    archs: str = "cpu"
    arm_archs: str | None = None
    glibc: str = "2.29"

    def archs_on(self, machine: str) -> str:
        return self.arm_archs if machine == "aarch64" and self.arm_archs else self.archs


# libtorch 2.10, best first for each vendor.
VARIANTS = (
    Variant("cu128", "cu128", ("12.8",), "12.8", "7.0 7.5 8.0 8.6 9.0 10.0 12.0", "8.0 9.0 10.0 12.0"),
    Variant("cu126", "cu126", ("12.6",), "12.6", "5.0 6.0 7.0 7.5 8.0 8.6 9.0", "8.0 9.0"),
    Variant("rocm7.0", "rocm70", ("7.0",), archs=ROCM_ARCHS, glibc="2.35"),
    Variant("rocm7.1", "rocm71", ("7.1",), archs=ROCM_ARCHS, glibc="2.35"),
    Variant("cpu", "cpu"),
)


def variant_named(name: str) -> Variant | None:
    return next((one for one in VARIANTS if name in (one.name, one.folder, *one.aliases)), None)


def vendor_of(folder: str) -> str | None:
    """floDl reads the vendor from the folder's name: cpu, nvidia, amd, or None where it does not tell."""
    patterns = {"cpu": r"cpu($|-)", "nvidia": r"(cu|sm)\d", "amd": r"(rocm|gfx)\d"}
    return next((vendor for vendor, pattern in patterns.items() if re.match(pattern, folder)), None)


def version_of(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"[0-9]{1,9}", text))


def driver_needed(cuda: str, *, ptx: bool = False) -> str | None:
    """Compiling PTX takes a driver as new as the toolkit; finished kernels only the major's floor."""
    floor = DRIVER_FLOORS.get((*version_of(cuda), 0)[0])
    return TOOLKIT_DRIVERS.get(".".join(cuda.split(".")[:2]), floor) if ptx else floor


def driver_suffices(driver: str, cuda: str, *, ptx: bool = False) -> bool:
    return version_of(driver) >= version_of(driver_needed(cuda, ptx=ptx) or "")


def coverage(archs: str, gpu: Gpu) -> str | None:
    """How a build with these archs runs on the GPU: "native", "ptx", or None where it does not."""
    tokens = [token for token in re.split(r"[\s,;]+", archs.lower()) if token]
    if gpu.vendor != "nvidia":
        return (
            "native" if (gpu.runs_as or gpu.arch) in (token.partition(":")[0] for token in tokens) else None
        )
    have, way = divmod(int(gpu.arch[3:]), 10), None
    for token in tokens:
        entry = re.fullmatch(r"(sm_?|compute_)?([0-9]{1,2})\.?([0-9])([af]?)(\+ptx)?", token)
        if not entry:
            continue
        built, suffix = (int(entry[2]), int(entry[3])), entry[4]
        exact = suffix == "a" or have in JETSONS
        in_family = have == built if exact else have[0] == built[0] and have >= built
        if in_family and entry[1] != "compute_":
            return "native"
        if (entry[5] or entry[1] == "compute_") and (in_family if suffix else have >= built):
            way = "ptx"
    return way


def covering(gpus: Sequence[Gpu], machine: str) -> Variant | None:
    """The best download that runs on all these GPUs."""
    return next((one for one in VARIANTS if all(coverage(one.archs_on(machine), gpu) for gpu in gpus)), None)


def gfx_override(gpus: Sequence[Gpu]) -> str | None:
    """The HSA_OVERRIDE_GFX_VERSION under which ROCm's builds run on all these GPUs, if a safe one exists."""
    return "10.3.0" if all(gpu.arch in RDNA2 for gpu in gpus) else None


def judge_libtorch(
    info: dict[str, Any] | None, gpus: Sequence[Gpu], system: dict[str, Any], request: Request
) -> list[Finding]:
    """Adds `archs_match` to the installed build's report."""
    offered = [] if request.cpu else [gpu for gpu in gpus if gpu.offered and gpu.vendor != "apple"]
    machine, findings = system.get("machine", ""), []
    if info is not None:
        archs = info.get("kernels")
        info["archs_match"] = [
            {"gpu": gpu.index, "covered": bool(coverage(archs or "", gpu))} for gpu in gpus if "archs" in info
        ]
        if archs:
            lenient = request.libtorch_wanted == "cpu"
            named = variant_named(info["path"].rpartition("/")[2])
            cuda = info.get("cuda") or (named.cuda if named else None)
            findings += _against(info["path"], info["vendor"], archs, cuda, offered, machine, lenient)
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
    if override := gfx_override(gpus):
        return f"Set HSA_OVERRIDE_GFX_VERSION={override} in `env`, with a ROCm variant."
    if any(gpu.vendor != "nvidia" for gpu in gpus):
        return f"No download covers {listed(gpus)}. Leave out what is not covered with `devices`."
    archs = ";".join(dict.fromkeys(f"{gpu.arch[3:-1]}.{gpu.arch[-1]}" for gpu in gpus))
    which = "both" if len(gpus) == 2 else "all" if len(gpus) > 2 else "it"
    return f'No build covers {which}: narrow `devices`, or run `fdl libtorch build --archs "{archs}"`.'
