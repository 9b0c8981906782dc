"""Which GPUs a host has, and which of them the job is offered after masks and `devices`.

floDl's FLODL_TESTING_GPU_JSON, where it is set, replaces the hardware.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from ...base.findings import ERROR, NOTICE, WARNING, Finding, refuse
from ...base.looks import Seen, is_mac, listed, quoted
from ...base.request import Request
from ..hardware import memory, sysctl
from .amd import INTEGRATED, apply_override, detect_amd
from .devices import DEVICE_VENDORS, device_fault, judge_devices
from .gpu import MIB, VENDOR_NAMES, VULKAN, Detected, Gpu
from .intel import detect_intel
from .memory import read_nvidia_bandwidth
from .nvidia import detect_nvidia
from .vulkan import detect_vulkan

SPOOF_VARIABLE = "FLODL_TESTING_GPU_JSON"
VENDORS = {"nvidia": "nvidia", "cuda": "nvidia", "amd": "amd", "rocm": "amd", "hip": "amd"}
NOTE_KINDS = ("hardware_unusable", "tool_failed", "unparsable", "mask_applied", "vendor_mismatch")
DEVICE_KEYS = {"arch": str, "sm": str, "vendor": str, "index": int, "name": str, "vram_mb": int}
NOTE_KEYS = {"message": str, "vendor": str, "kind": str}
METAL_SHARE = 2 / 3  # of RAM; Metal's default working set is at least this


def look_at_gpus(request: Request, user: str) -> Seen:
    root, findings = Path(request.root), []
    if os.environ.get(SPOOF_VARIABLE, "").strip():
        detected = spoofed(os.environ[SPOOF_VARIABLE])
        detected["amd"].faults += apply_override(detected["amd"].gpus)
        findings.append(Finding("gpu-spoofed", f"{SPOOF_VARIABLE} stands in for the GPUs.", "", NOTICE))
    elif is_mac():
        detected = {"apple": _detect_apple(root)}
    else:
        amd = detect_amd(root, user, needs_runtime=request.training)
        detected = {"nvidia": detect_nvidia(root), "amd": amd}
        if request.measure_copy:
            read_nvidia_bandwidth(detected["nvidia"].gpus, root)
        if request.any_device or "intel" in needed_vendors(request):
            detected["intel"] = detect_intel(root)
    asked = request.node_devices.values()
    if any(VULKAN in one and not device_fault(one) for one in asked) and not is_mac():
        detected[VULKAN] = detect_vulkan(root, request.timeout / 2)
        _leave_to_torch(detected, request)
    gpus = [gpu for found in detected.values() for gpu in found.gpus]
    for vendor, found in detected.items():
        faults = found.faults + apply_masks(vendor, found.gpus, os.environ)
        if vendor == "amd" and _runs_on_nvidia(detected["nvidia"].gpus, request):
            faults = _beside_nvidia(found, faults)
        findings += [weigh(fault, vendor, request) for fault in faults]
    _budget(gpus, memory(root), request.gpu_ram_share)
    findings += _choose(gpus, request)
    if not any(finding.severity == ERROR for finding in findings):  # a broken driver is never "no GPU"
        findings += _shortfall(gpus, request)
    return Seen({"gpus": [gpu.to_json() for gpu in gpus]}, findings)


def _leave_to_torch(detected: Mapping[str, Detected], request: Request) -> None:
    """Vulkan lists those cards too that other nodes drive through torch. They get all of their maker's."""
    makers = needed_vendors(request)
    if request.any_device:
        makers |= {vendor for vendor, found in detected.items() if any(not gpu.unified for gpu in found.gpus)}
    for gpu in detected[VULKAN].gpus:
        if gpu.offered and gpu.arch in makers:
            gpu.offered = False
            cause = f"{gpu} is not offered to Vulkan, as another node uses {VENDOR_NAMES[gpu.arch]} cards."
            detected[VULKAN].faults.append(Finding("gpu-masked", cause, "", NOTICE))


def _runs_on_nvidia(cards: Sequence[Gpu], request: Request) -> bool:
    """One build of torch drives one vendor's GPUs, and that is NVIDIA's unless the file asks for AMD's."""
    asked = [request.libtorch_wanted or "", *(one for node in request.node_devices.values() for one in node)]
    offered = [
        gpu for gpu in cards if gpu.offered and (request.devices is None or gpu.index in request.devices)
    ]
    return bool(offered) and not any(name.startswith("rocm") for name in asked)


def _beside_nvidia(amd: Detected, faults: Sequence[Finding]) -> list[Finding]:
    """The faults of AMD GPUs that the job will not use. Those of a processor's own graphics do not count."""
    gpus = [*amd.gpus, *amd.unusable]
    if not gpus or not all(gpu.unified for gpu in gpus):
        return [replace(one, severity=WARNING) if one.severity == ERROR else one for one in faults]
    for gpu in gpus:
        gpu.offered = False
    cause = f"{listed(gpus)} is integrated and this host has NVIDIA cards, so it is not offered."
    return [Finding("gpu-integrated-skipped", cause, "", NOTICE)]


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


def examinable(gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """`env` is added to this process's. Described GPUs have no health, nor do Apple's or Intel's tell it."""
    if str({**os.environ, **env}.get(SPOOF_VARIABLE, "")).strip():
        return []
    return [gpu for gpu in gpus if gpu.vendor in ("nvidia", "amd")]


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


def spoofed(text: str) -> dict[str, Detected]:
    """What the variable's value says of each vendor."""
    try:
        return _parse(json.loads(text))
    except (ValueError, RecursionError) as error:
        fix = 'Unset it, or give it a list such as [{"arch": "sm_86", "vram_mb": 24576}].'
        raise refuse("gpu-spoof-invalid", f"{SPOOF_VARIABLE} is not valid: {error}.", fix) from None


def _parse(value: Any) -> dict[str, Detected]:
    whole = _fields({"gpus": value} if isinstance(value, list) else value, {"gpus": list, "notes": list})
    found = {"nvidia": Detected(), "amd": Detected()}
    for position, entry in enumerate(whole.get("gpus", ())):
        device = _fields(entry, DEVICE_KEYS)
        vendor, index = _vendor(device), device.get("index", position)
        arch = _arch(device.get("arch", device.get("sm", "")), vendor)
        if any(gpu.index == index for gpu in found[vendor].gpus):
            raise ValueError(f"two GPUs have index {index}")
        name = device.get("name", f"{VENDOR_NAMES[vendor]} spoofed {arch}")
        found[vendor].gpus.append(
            Gpu(index, name, vendor, arch, device.get("vram_mb", 0), unified=arch in INTEGRATED)
        )
    for entry in whole.get("notes", ()):
        note = _fields(entry, NOTE_KEYS)
        kind = note.get("kind", NOTE_KINDS[0])
        if "message" not in note or kind not in NOTE_KINDS:
            raise ValueError(f"a note needs a message, and its kind is one of {', '.join(NOTE_KINDS)}")
        severity = NOTICE if kind == "mask_applied" else ERROR
        finding = Finding(
            "gpu-spoof-note", f"{note['message']} ({kind})", f"Unset {SPOOF_VARIABLE}.", severity
        )
        found[_vendor(note)].faults.append(finding)
    return found


def _fields(entry: Any, types: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object, not {json.dumps(entry)[:60]}")
    for key, value in entry.items():
        if key not in types:
            raise ValueError(f"unknown key {key!r}")
        if value is not None and (type(value) is not types[key] or (types[key] is int and value < 0)):
            raise ValueError(f"{key} cannot be {json.dumps(value)[:60]}")
    return {key: value for key, value in entry.items() if value is not None}


def _vendor(entry: dict[str, Any]) -> str:
    name = entry.get("vendor", "nvidia").strip().lower()
    if name not in VENDORS:
        raise ValueError(f"unknown vendor {name!r}")
    return VENDORS[name]


def _arch(text: str, vendor: str) -> str:
    pattern = r"(?:sm_?)?([1-9]\d?)\.?(\d)" if vendor == "nvidia" else r"(gfx[0-9a-f]{3,4})(?::.*)?"
    match = re.fullmatch(pattern, text.strip().lower(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is no arch of an {VENDOR_NAMES[vendor]} GPU")
    return f"sm_{match[1]}{match[2]}" if vendor == "nvidia" else match[1]
