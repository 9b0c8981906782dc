"""AMD GPUs, from the kernel's KFD topology."""

from __future__ import annotations

import grp
import os
import re
import shlex
from pathlib import Path
from typing import Mapping

from ...base.findings import Finding
from ...base.looks import entries, listed, numbers, quoted, read
from .gpu import MIB, Detected, Gpu, cards_on_bus

AMD = 4098
GPU_HEAPS = (1, 2)
INTEGRATED = {
    f"gfx{name}"
    for name in "902 909 90c 1013 1033 1035 1036 1037 1103 1150 1151 1152 1153".split()  # noqa: SIM905
}


def gfx_name(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def detect_amd(root: Path, user: str, *, needs_runtime: bool) -> Detected:
    found, devices = Detected(), [root / "dev/kfd"]
    nodes = [node for node in entries(root / "sys/class/kfd/kfd/topology/nodes") if node.name.isdecimal()]
    for node in sorted(nodes, key=lambda node: int(node.name)):
        text = read(node / "properties")  # empty where a device cgroup hides the GPU
        properties = numbers(text)
        if not text or properties.get("simd_count") == 0 or properties.get("vendor_id", AMD) != AMD:
            continue
        if not all(properties.get(name) for name in ("simd_count", "vendor_id", "gfx_target_version")):
            cause = f"KFD node {node.name} does not say which GPU it is: {quoted(text)}"
            found.faults.append(Finding("gpu-unparsable", cause, "Upgrade the kernel or the amdgpu driver."))
            continue
        found.gpus.append(_gpu(root, node, len(found.gpus), properties))
        render = root / f"dev/dri/renderD{properties.get('drm_render_minor')}"
        if os.path.exists(render):
            devices.append(render)
    cards = [str(gpu) for gpu in found.gpus] or [f"PCI {card}" for card in cards_on_bus(root, "0x1002")]
    if not cards:
        return found
    fault = _unusable(root, listed(cards), found.gpus, devices, user) or (
        _no_runtime(root, listed(cards)) if needs_runtime else None
    )
    if fault:
        return Detected(faults=[*found.faults, fault], unusable=found.gpus)
    found.faults += apply_override(found.gpus)
    return found


def _gpu(root: Path, node: Path, index: int, properties: dict[str, int]) -> Gpu:
    version = properties["gfx_target_version"]
    arch = gfx_name(version // 10000, version // 100 % 100, version % 100)
    banks = [numbers(read(bank / "properties")) for bank in entries(node / "mem_banks")]
    size = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in GPU_HEAPS)
    size = size or max((bank.get("size_in_bytes", 0) for bank in banks), default=0)
    unified = arch in INTEGRATED or properties.get("cpu_cores_count", 0) > 0
    card = root / f"sys/class/drm/renderD{properties.get('drm_render_minor')}/device"
    used = read(card / "mem_info_vram_used").strip()
    return Gpu(
        index=index,
        name=f"AMD GPU {arch}",
        vendor="amd",
        arch=arch,
        vram_mb=size // MIB,
        uuid=f"GPU-{properties['unique_id']:016x}" if properties.get("unique_id") else None,
        driver=read(root / "sys/module/amdgpu/version").strip() or None,
        free_mb=max(0, size - int(used)) // MIB if used.isdecimal() and not unified else None,
        unified=unified,
        memory_gbps=None if unified else _bandwidth(banks, version),
    )


def _bandwidth(banks: list[dict[str, int]], version: int) -> int | None:
    """GB a second, from the memory's base clock. The bus and the GPU's version tell the kind of memory."""
    bits, mhz = (max((bank.get(key, 0) for bank in banks), default=0) for key in ("width", "mem_clk_max"))
    hbm = 4 if 90400 <= version < 100000 else 2  # transfers a cycle: HBM3 from gfx940 on, else HBM2
    gddr = 16 if version >= 100300 else 0  # GDDR6 from RDNA 2 on
    return round((hbm if bits >= 1024 else gddr) * mhz * bits / 8e3) or None


def _unusable(root: Path, cards: str, gpus: list[Gpu], devices: list[Path], user: str) -> Finding | None:
    if not gpus or not os.path.exists(devices[0]):
        lack = "there is no /dev/kfd" if gpus else "KFD lists no GPU"
        fix = "Load the amdgpu driver (`sudo modprobe amdgpu`). Give a container /dev/kfd and /dev/dri."
        return Finding("amd-driver-missing", f"This host has an AMD GPU ({cards}), but {lack}.", fix)
    for device in devices:
        if not os.access(device, os.R_OK | os.W_OK):
            status, name = os.stat(device), f"/{device.relative_to(root)}"
            try:
                group = grp.getgrgid(status.st_gid).gr_name
            except KeyError:
                group = str(status.st_gid)
            cause = f"{user} cannot open {name} (mode {status.st_mode & 0o777:04o}, group {group})."
            fix = f"Run `sudo usermod -aG {shlex.quote(group)} {shlex.quote(user)}`, then log in again."
            if status.st_gid == 0 or status.st_mode & 0o060 != 0o060:
                fix = f"Give {name} the group render and mode 0660 in a udev rule, and add {user} to render."
            return Finding("amd-no-access", cause, fix)
    return None


def runtime_folder(root: Path, env: Mapping[str, str] = os.environ) -> Path | None:
    """Where the system's ROCm runtime lies."""
    homes = [Path(env[name]) for name in ("ROCM_PATH", "HIP_PATH", "HSA_PATH") if env.get(name)]
    for home in (*homes, root / "opt/rocm"):
        for folder in (home / "lib", home / "lib64"):
            if any(os.path.exists(folder / f"libhsa-runtime64.so{end}") for end in ("", ".1")):
                return folder
    return None


def _no_runtime(root: Path, cards: str) -> Finding | None:
    if runtime_folder(root):
        return None
    cause = f"This host has an AMD GPU ({cards}), but no libhsa-runtime64.so in $ROCM_PATH or /opt/rocm."
    fix = (
        "Set ROCM_PATH, or from AMD's repository: `sudo apt install hsa-rocr` or `sudo dnf install hsa-rocr`."
    )
    return Finding("rocm-runtime-missing", cause, fix)


def apply_override(gpus: list[Gpu]) -> list[Finding]:
    """HSA_OVERRIDE_GFX_VERSION makes the runtime load another arch's kernels."""
    override = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").strip()
    version = re.fullmatch(r"(\d{1,2})\.(\d{1,2})\.(\d{1,2})", override)
    if version:
        for gpu in gpus:
            gpu.runs_as = gfx_name(*map(int, version.groups()))
    elif override and gpus:
        cause = f"HSA_OVERRIDE_GFX_VERSION is {quoted(override)}, which the ROCm runtime refuses."
        return [
            Finding("gfx-override-invalid", cause, "Write it as three numbers, like 10.3.0, or unset it.")
        ]
    return []
