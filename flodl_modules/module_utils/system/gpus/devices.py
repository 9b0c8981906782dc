"""Whether a host has the devices that its pipeline nodes ask for, and whether a stage can drive them."""

from __future__ import annotations

from typing import Mapping, Sequence

from ...base.findings import Finding
from ...base.looks import listed
from ..torch_builds import BUILDS, drives, remedy
from .gpu import VENDOR_NAMES, VULKAN, Gpu

DEVICE_VENDORS = {"cuda": "nvidia", "rocm": "amd", "metal": "apple", "oneapi": "intel", VULKAN: VULKAN}


def device_fault(devices: Sequence[str]) -> tuple[str, str] | None:
    """What is wrong with a node's `device` on any host, and the fix."""
    foreign = [device for device in devices if device != "cpu" and device not in DEVICE_VENDORS]
    if foreign:
        return f"a stage cannot drive {' or '.join(foreign)}", f"Use one of cpu, {', '.join(DEVICE_VENDORS)}."
    gpus = [device for device in devices if device != "cpu"]
    if len(gpus) > 1:
        return f"a node cannot use both {gpus[0]} and {gpus[1]}", f"Use {gpus[0]}, or {gpus[0]}+cpu."
    if gpus and devices[0] == "cpu":
        return "layers spill only from a GPU to the CPU", f"Use {gpus[0]}+cpu, or cpu."
    return None


def judge_devices(asked: Mapping[str, Sequence[str]], offered: Sequence[Gpu]) -> list[Finding]:
    """`asked` has each node's devices, by its addr."""
    findings = []
    for addr, devices in asked.items():
        fault = device_fault(devices)
        if fault:
            cause = f"Node {addr} asks for {'+'.join(devices)}, and {fault[0]}."
            findings.append(Finding("device-unsupported", cause, fault[1]))
    wanted = [device for device in DEVICE_VENDORS if any(device in devices for devices in asked.values())]
    of_torch = [device for device in wanted if device != VULKAN]
    if len(of_torch) > 1 and not findings:
        cause = f"This host's nodes ask for {listed(of_torch)}. They share one torch, which drives one kind."
        findings.append(Finding("device-unsupported", cause, "Use one of them, and vulkan for other GPUs."))
    for device in wanted:
        nodes = [addr for addr, devices in asked.items() if device in devices]
        theirs = [gpu for gpu in offered if gpu.vendor == DEVICE_VENDORS[device]]
        need = 1 if device == "metal" else len(nodes)
        takes = (
            f"Device {device} for {listed(nodes)} takes {need} {VENDOR_NAMES[DEVICE_VENDORS[device]]} GPU(s)"
        )
        if len(theirs) < need:
            fix = "Set `device: cpu`, or move the node to a GPU host."
            findings.append(Finding("gpu-missing", f"{takes}; this host offers {len(theirs)}.", fix))
        elif max(sum(drives(build, gpu.to_json()) for gpu in theirs) for build in BUILDS.values()) < need:
            cause = f"{takes}, and no build of torch drives that many of {listed(theirs)}"
            fix = remedy([gpu.to_json() for gpu in theirs])
            findings.append(Finding("no-torch-build", f"{cause} under driver {theirs[0].driver}.", fix))
    return findings
