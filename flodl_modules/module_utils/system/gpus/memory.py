"""A card's memory as its driver tells of it: the bandwidth, and what a process holds.

Nothing here runs on a card or allocates there, so a job on it is not disturbed.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Sequence

from ...base.looks import entries, numbers, read
from .gpu import MIB, Gpu
from .nvidia import WSL_TOOLS, list_holders

NVML = "libnvidia-ml.so.1"
NVML_CLOCK_MEM = 2


def read_nvidia_bandwidth(gpus: Sequence[Gpu], root: Path) -> None:
    """Set `memory_gbps` from each card's top memory clock and bus width. Call it in a child process."""
    cards = [gpu for gpu in gpus if gpu.uuid and not gpu.unified]
    with contextlib.suppress(OSError, ImportError, AttributeError):  # no NVML, no ctypes, an old driver
        import ctypes

        in_wsl = root / WSL_TOOLS / NVML
        nvml: Any = cards and ctypes.CDLL(str(in_wsl) if os.path.exists(in_wsl) else NVML)
        if not cards or nvml.nvmlInit_v2():
            return
        for gpu in cards:
            handle, mhz, bits = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint()
            if not (
                nvml.nvmlDeviceGetHandleByUUID(str(gpu.uuid).encode(), ctypes.byref(handle))
                or nvml.nvmlDeviceGetMaxClockInfo(handle, NVML_CLOCK_MEM, ctypes.byref(mhz))
                or nvml.nvmlDeviceGetMemoryBusWidth(handle, ctypes.byref(bits))
            ):
                gpu.memory_gbps = round(2 * mhz.value * bits.value / 8e3) or None  # two transfers a cycle
        nvml.nvmlShutdown()


def held_by(pids: Sequence[int], root: Path) -> dict[str, dict[str, int]]:
    """The bytes that each process holds, by its id and the card's UUID. Call it in a child process.

    A process is missing where the driver does not tell, as in a container with process ids of its own.
    """
    held: dict[str, dict[str, int]] = {}
    for holder in list_holders(root) or ():
        if holder.pid in pids and holder.held_mb:
            held.setdefault(str(holder.pid), {})[holder.uuid] = holder.held_mb * MIB
    kfd = root / "sys/class/kfd/kfd"
    for node in entries(kfd / "topology/nodes"):
        unique, number = numbers(read(node / "properties")).get("unique_id"), read(node / "gpu_id").strip()
        for pid in map(str, pids):
            if unique and (size := read(kfd / "proc" / pid / f"vram_{number}").strip()).isdecimal():
                held.setdefault(pid, {})[f"GPU-{unique:016x}"] = int(size)
    return held
