"""Visibility masks, read as the drivers read them."""

from __future__ import annotations

import re
from typing import Mapping, Sequence

from ..findings import NOTICE, WARNING, Finding
from .gpu import Gpu
from .looks import listed, quoted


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
