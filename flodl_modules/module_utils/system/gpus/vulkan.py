"""The devices that the Vulkan loader lists, and which of them a stage may use. A stage asks here too."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from ...base.findings import ERROR, NOTICE, Finding, Refusal
from ...base.isolate import Overdue, isolated
from ...base.looks import entries, listed, quoted
from .gpu import MIB, VULKAN, Detected, Gpu

LOADER = "libvulkan.so.1"
CXX_LIBRARY = "libstdc++.so.6"
CXX_SYMBOL = (
    b"_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE",
    b"GLIBCXX_3.4.30",
)  # ggml's newest
MASK = "GGML_VK_VISIBLE_DEVICES"
CHOICE = "FLODL_VULKAN_DEVICE"  # the plan's device for a stage: its UUID, or its index if it has none
SOFTWARE = "software"  # the `arch` of a device that is the CPU. That of any other is its maker.
MAKERS = {0x1002: "amd", 0x10DE: "nvidia", 0x8086: "intel"}
VERSION_1_2 = 1 << 22 | 2 << 12
INTEGRATED, CPU = 1, 4
DEVICE_LOCAL = 1
NO_DRIVER = (-3, -9)  # the statuses for a driver that finds no device, and for no driver at all
INSTALL = (
    "Install the Vulkan loader and the card's Vulkan driver: libvulkan1 and mesa-vulkan-drivers with apt, "
    "vulkan-loader and mesa-vulkan-drivers with dnf. NVIDIA's is part of its graphics driver."
)


def detect_vulkan(root: Path, timeout: float) -> Detected:
    """The drivers load in a process of their own, so one that hangs or crashes hides no other GPU."""

    def look() -> Any:
        found = _detect(root)
        return [gpu.to_json() for gpu in found.gpus], [fault.to_json() for fault in found.faults]

    try:
        gpus, faults = isolated(look, timeout=timeout)
    except (Overdue, Refusal) as error:
        what = f"gave no answer in {timeout:g} s" if isinstance(error, Overdue) else "crashed"
        fix = "Read `dmesg` and run `vulkaninfo` there. VK_ICD_FILENAMES in `env` names the drivers to load."
        return Detected(faults=[Finding("vulkan-driver-broken", f"A Vulkan driver {what}.", fix)])
    return Detected(list(map(Gpu.from_json, gpus)), list(map(Finding.from_json, faults)))


def _detect(root: Path) -> Detected:
    try:
        gpus = vulkan_devices(os.environ)
    except (OSError, ImportError, AttributeError) as error:
        return Detected(faults=[Finding("vulkan-missing", f"Vulkan cannot start: {error}.", INSTALL)])
    if not any(gpu.offered for gpu in gpus):
        return Detected(gpus, [_none_offered(gpus, root)])
    if not _has_cxx_library():
        cause = f"ggml needs the {CXX_LIBRARY} of GCC 12 or newer, which this host lacks."
        fix = "Use Debian 12, Ubuntu 22.04, RHEL 10 or newer, or another device."
        return Detected(gpus, [Finding("vulkan-system-too-old", cause, fix)])
    software = [gpu for gpu in gpus if gpu.offered and gpu.arch == SOFTWARE]
    cause = f"{MASK} offers {listed(software)}, which is far slower than `device: cpu`."
    return Detected(gpus, [Finding("vulkan-software", cause, "", NOTICE)] if software else [])


def _none_offered(gpus: Sequence[Gpu], root: Path) -> Finding:
    closed = [node for node in entries(root / "dev/dri", "renderD") if not os.access(node, os.R_OK | os.W_OK)]
    if gpus and MASK in os.environ:
        cause = f"{MASK}={quoted(os.environ[MASK])} names none of {listed(gpus)}."
        return Finding("vulkan-missing", cause, "Correct it, or unset it.", ERROR)
    cause = (
        f"Vulkan lists only {listed(gpus)}." if gpus else "Vulkan lists no device of version 1.2 or newer."
    )
    fix = f"Add the service's user to the group render: it may not open {closed[0]}." if closed else INSTALL
    if gpus:
        fix += f" To test on the software device, set {MASK}: '{gpus[0].index}' in `env`."
    return Finding("vulkan-missing", cause, fix)


def _has_cxx_library() -> bool:
    import ctypes as c

    try:
        library = c.CDLL(CXX_LIBRARY)
    except OSError:
        return False
    find = c.CFUNCTYPE(c.c_void_p, c.c_void_p, c.c_char_p, c.c_char_p)(("dlvsym", c.CDLL("libdl.so.2")))
    return bool(find(library._handle, *CXX_SYMBOL))


def vulkan_devices(env: Mapping[str, str]) -> list[Gpu]:
    """Every device of Vulkan 1.2. The mask's are offered, or else all but software. It loads the drivers.

    A card with two drivers is listed twice, and offered once.
    """
    gpus, seen = list(_devices()), set()
    named = [int(number) for number in re.findall(r"[0-9]{1,9}", env.get(MASK, ""))]
    for gpu in gpus:
        wanted = gpu.index in named if MASK in env else gpu.arch != SOFTWARE
        gpu.offered = wanted and gpu.uuid not in seen
        seen |= {gpu.uuid} if gpu.offered and gpu.uuid else set()
    return gpus


def _devices() -> Iterator[Gpu]:
    import ctypes as c
    import uuid

    u32, u64, pointer = c.c_uint32, c.c_uint64, c.c_void_p

    def structure(kind: int, then: Any = None, **fields: Any) -> Any:
        """A zeroed structure of Vulkan's, with the one that follows it in a chain."""
        layout = [("sType", u32), ("pNext", pointer), *fields.items()]
        return type("Vk", (c.Structure,), {"_fields_": layout})(kind, then and c.addressof(then))

    library = c.CDLL(LOADER)
    app = structure(0, name=pointer, version=u32, engine=pointer, engine_version=u32, api=u32)
    order = structure(1, flags=u32, app=pointer, layers_and_extensions=u64 * 4)
    app.api, order.app = VERSION_1_2, c.addressof(app)
    instance, count, handles = pointer(), u32(64), (pointer * 64)()
    status = library.vkCreateInstance(c.byref(order), None, c.byref(instance))
    status = status or library.vkEnumeratePhysicalDevices(instance, c.byref(count), handles)
    if status < 0:
        raise OSError(
            "no driver finds a device" if status in NO_DRIVER else f"the loader's status is {status}"
        )
    for index in range(count.value):
        driver = structure(1000196000, id=u32, name=c.c_char * 256, info=c.c_char * 256, conformance=u32)
        ids = structure(1000071004, driver, uuid=c.c_uint8 * 16, others=u32 * 8)
        numbers = dict.fromkeys(("api", "driver", "vendor", "id", "type"), u32)
        device = structure(1000059001, ids, **numbers, name=c.c_char * 256, limits=u64 * 68)
        library.vkGetPhysicalDeviceProperties2(pointer(handles[index]), c.byref(device))
        if device.api < VERSION_1_2:
            continue
        budget = structure(1000237000, allowed=u64 * 16, used=u64 * 16)  # zeros where the driver has none
        memory = structure(1000059006, budget, types=u32 * 65, count=u32, heaps=u64 * 2 * 16)  # size, flags
        library.vkGetPhysicalDeviceMemoryProperties2(pointer(handles[index]), c.byref(memory))
        heaps = [
            (flags & DEVICE_LOCAL, size, min(size, allowed or size))
            for (size, flags), allowed in zip(memory.heaps[: memory.count], budget.allowed)
        ]
        unified = device.type in (INTEGRATED, CPU)
        _, size, free = map(sum, zip(*heaps)) if unified else max(heaps)
        has_uuid = device.type != CPU and any(ids.uuid)  # a software device's is the same on every host
        yield Gpu(
            index=index,
            name=device.name.decode(errors="replace"),
            vendor=VULKAN,
            arch=SOFTWARE if device.type == CPU else MAKERS.get(device.vendor, f"0x{device.vendor:04x}"),
            vram_mb=size // MIB,
            uuid=f"GPU-{uuid.UUID(bytes=bytes(ids.uuid))}" if has_uuid else None,
            driver=b" ".join((driver.name, driver.info)).decode(errors="replace").strip(),
            free_mb=free // MIB,
            unified=unified,
        )
    library.vkDestroyInstance(instance, None)
