"""Which GPUs a host has, which of them the job is offered, and whether that is enough."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Mapping, Sequence

from ...base.findings import ERROR, NOTICE, WARNING, Finding
from ...base.looks import Seen, is_mac, listed, quoted
from ...base.request import Request
from ..hardware import memory, sysctl
from . import spoof
from .amd import apply_override, detect_amd
from .devices import DEVICE_VENDORS, judge_devices
from .gpu import MIB, VENDOR_NAMES, Detected, Gpu
from .intel import detect_intel
from .nvidia import detect_nvidia

METAL_SHARE = 2 / 3  # of RAM; Metal's default working set is at least this


def select(mask: str, gpus: Sequence[Gpu], *, repeats_hide_all: bool) -> list[Gpu]:
    """The GPUs that a mask lets through. The first entry that names no single GPU ends the list."""
    chosen: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        number = re.match(r"\+?[0-9]{1,9}", entry)  # as strtoul: "1gpu" is 1
        if number:
            named = list(gpus[int(number[0]) : int(number[0]) + 1])
        elif entry.startswith("GPU-"):
            named = [gpu for gpu in gpus if (gpu.uuid or "").lower().startswith(entry.lower())]
        else:
            named = []
        if len(named) != 1:
            break
        if named[0] in chosen:
            return [] if repeats_hide_all else chosen
        chosen += named
    return chosen


def masks_in_force(vendor: str, env: Mapping[str, str]) -> list[str]:
    """The variables that apply, in order. HIP counts among the GPUs that ROCr has let through."""
    if vendor == "nvidia":
        return [name for name in ("CUDA_VISIBLE_DEVICES",) if name in env]
    if vendor != "amd":
        return []
    hip = [
        name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL") if name in env
    ]
    return [name for name in ("ROCR_VISIBLE_DEVICES",) if name in env] + hip[:1]


def apply_masks(vendor: str, gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Finding]:
    """Withdraw the offer of each hidden GPU."""
    names, visible = masks_in_force(vendor, env), list(gpus)
    if not gpus or not names:
        return []
    for name in names:
        visible = select(env[name], visible, repeats_hide_all=vendor == "nvidia")
    for gpu in gpus:
        gpu.offered = gpu in visible
    hidden = [gpu for gpu in gpus if not gpu.offered]
    masks = " with ".join(f"{name}={quoted(env[name])}" for name in names)
    if vendor == "nvidia" and "MIG-" in env[names[0]]:
        cause = f"{masks} names a MIG instance, whose memory the probe cannot measure."
        return [Finding("gpu-mig", cause, "Offer a whole GPU.")]
    findings = [Finding("gpu-masked", f"{masks} hides {listed(hidden)}.", "", NOTICE)] if hidden else []
    by_number = vendor == "nvidia" and hidden and visible and "GPU-" not in env[names[0]]
    if by_number and len({gpu.name for gpu in gpus}) > 1 and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        cause = f"{masks} counts unlike GPUs fastest first, so CUDA may not pick {listed(visible)}."
        fix = "Name the GPUs by UUID, or set CUDA_DEVICE_ORDER=PCI_BUS_ID beside the mask."
        findings.append(Finding("gpu-order-ambiguous", cause, fix, WARNING))
    return findings


def needed_vendors(request: Request) -> set[str]:
    """The vendors whose faults stop the job."""
    if request.training or request.script:
        return set() if request.cpu else {"nvidia", "amd"}
    devices = {device for devices in request.node_devices.values() for device in devices}
    return {DEVICE_VENDORS[device] for device in devices if device in DEVICE_VENDORS}


def weigh(finding: Finding, vendor: str, request: Request) -> Finding:
    """A fault of a GPU that the job does not need only warns."""
    if finding.severity == ERROR and vendor not in needed_vendors(request):
        return replace(finding, severity=WARNING)
    return finding


def look_at_gpus(request: Request, user: str) -> Seen:
    root, findings = Path(request.root), []
    if os.environ.get(spoof.VARIABLE, "").strip():
        detected = spoof.spoofed(os.environ[spoof.VARIABLE])
        detected["amd"].faults += apply_override(detected["amd"].gpus)
        findings.append(Finding("gpu-spoofed", f"{spoof.VARIABLE} stands in for the GPUs.", "", NOTICE))
    elif is_mac():
        detected = {"apple": _detect_apple(root)}
    else:
        amd = detect_amd(root, user, needs_runtime=request.training)
        detected = {"nvidia": detect_nvidia(root), "amd": amd}
        if request.any_device or "intel" in needed_vendors(request):
            detected["intel"] = detect_intel(root)
    gpus = [gpu for found in detected.values() for gpu in found.gpus]
    for vendor, found in detected.items():
        faults = found.faults + apply_masks(vendor, found.gpus, os.environ)
        findings += [weigh(fault, vendor, request) for fault in faults]
    _budget(gpus, memory(root), request.gpu_ram_share)
    findings += _choose(gpus, request)
    if not any(finding.severity == ERROR for finding in findings):  # a broken driver is never "no GPU"
        findings += _shortfall(gpus, request)
    return Seen({"gpus": [gpu.to_json() for gpu in gpus]}, findings)


def _detect_apple(root: Path) -> Detected:
    if sysctl("hw.optional.arm64") != "1":  # true under Rosetta too, where uname says x86_64
        return Detected()
    chip, ram = sysctl("machdep.cpu.brand_string") or "Apple silicon", memory(root)
    size = int(ram["total"] * METAL_SHARE) // MIB if ram else 0
    return Detected([Gpu(0, chip, "apple", "-".join(chip.lower().split()), size, unified=True)])


def _budget(gpus: Sequence[Gpu], ram: dict[str, int] | None, share: float | None) -> None:
    """A unified GPU draws on the host's RAM, so it has no more than that, or than its share of it."""
    for gpu in gpus:
        if gpu.unified and ram:
            gpu.vram_mb = min(gpu.vram_mb or ram["total"], ram["total"] // MIB)
            allowed = gpu.vram_mb if share is None else int(min(share, 1) * ram["total"]) // MIB
            gpu.free_mb = min(gpu.vram_mb, allowed, ram["available"] // MIB)
        elif gpu.free_mb is None:
            gpu.free_mb = gpu.vram_mb


def _choose(gpus: Sequence[Gpu], request: Request) -> list[Finding]:
    """Apply `devices`. Where nobody has chosen, a card displaces the graphics inside the processor."""
    visible = [gpu for gpu in gpus if gpu.offered]
    if request.devices is not None:
        for gpu in visible:
            gpu.offered = gpu.index in request.devices
        absent = sorted(set(request.devices) - {gpu.index for gpu in visible})
        if not absent or not visible:
            return []
        cause = f"The file asks for GPU {listed(absent)}, and this host shows only {listed(visible)}."
        finding = Finding("gpu-index-missing", cause, "Correct `devices` or `local_devices`, or the mask.")
        return [weigh(finding, visible[0].vendor, request)]
    usable = [gpu for gpu in visible if gpu.vendor in (needed_vendors(request) or VENDOR_NAMES)]
    cards = [gpu for gpu in usable if not gpu.unified and (request.training or gpu.vendor == "amd")]
    displaced = [gpu for gpu in visible if gpu.unified and gpu.vendor == "amd"]
    if not cards or not displaced or masks_in_force("amd", os.environ):
        return []
    for gpu in displaced:
        gpu.offered = False
    cause = f"{listed(displaced)} is integrated and would hold back {listed(cards)}, so it is not offered."
    return [Finding("gpu-integrated-skipped", cause, "To use it, name it in `devices`.", NOTICE)]


def _shortfall(gpus: Sequence[Gpu], request: Request) -> list[Finding]:
    offered = [gpu for gpu in gpus if gpu.offered]
    if request.training:
        if request.cpu or any(gpu.vendor != "apple" for gpu in offered):
            return []
        if offered or not gpus:
            cause = "No usable GPU: this host has none from NVIDIA or AMD, and floDl needs one."
            return [Finding("gpu-missing", cause, "Use a host with a GPU, or waive it with --cpu.")]
        cause = f"No usable GPU: a mask or `devices` withholds {listed(gpus)}."
        return [Finding("gpu-missing", cause, "Widen the mask or `devices`.")]
    return judge_devices(request.node_devices, offered)
