"""Intel GPUs, as Level Zero lists them. torch asks the same library, so both count them alike."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator

from ...base.findings import Finding
from ...base.looks import listed
from .gpu import MIB, Detected, Gpu, cards_on_bus

LOADER = "libze_loader.so.1"
GPUS_ONLY, INTEGRATED = 1, 1
DEVICE_PROPERTIES, MEMORY_PROPERTIES = 3, 7
FIX = (
    "Install Intel's compute driver (on Ubuntu, libze1 and libze-intel-gpu1), "
    "and add the service's user to the group render."
)


def detect_intel(root: Path) -> Detected:
    """Call it in a child process: it loads the driver, and sets the environment that a stage will have."""
    os.environ["ZE_FLAT_DEVICE_HIERARCHY"] = "FLAT"
    os.environ.pop("ZE_AFFINITY_MASK", None)
    try:
        gpus, said = list(_gpus()), "it lists none"
    except (OSError, ImportError, AttributeError) as error:
        gpus, said = [], str(error)
    cards = cards_on_bus(root, "0x8086")
    if gpus or not cards:
        return Detected(gpus)
    cause = f"This host has an Intel GPU (PCI {listed(cards)}), but Level Zero cannot use it: {said}."
    return Detected(faults=[Finding("intel-driver-missing", cause, FIX)])


def _gpus() -> Iterator[Gpu]:
    import ctypes as c

    head: list[tuple[str, Any]] = [("stype", c.c_uint32), ("next", c.c_void_p)]

    class Device(c.Structure):  # ze_device_properties_t
        _fields_ = (
            *head,
            *((name, c.c_uint32) for name in ("type", "vendor", "id", "flags", "subdevice", "clock")),
            ("largest_allocation", c.c_uint64),
            ("geometry", c.c_uint32 * 7),
            ("timer", c.c_uint64),
            ("timestamp_bits", c.c_uint32 * 2),
            ("uuid", c.c_uint8 * 16),
            ("name", c.c_char * 256),
        )

    class Memory(c.Structure):  # ze_device_memory_properties_t
        _fields_ = (*head, ("bus", c.c_uint32 * 3), ("size", c.c_uint64), ("name", c.c_char * 256))

    library = c.CDLL(LOADER)

    def call(function: str, *arguments: Any) -> None:
        status = getattr(library, function)(*arguments)
        if status:
            raise OSError(f"{function} returns {status:#x}")

    def each(function: str, blank: Any, *owner: Any) -> Any:
        count = c.c_uint32(0)
        call(function, *owner, c.byref(count), None)
        items = (type(blank) * count.value)(*[blank] * count.value)
        call(function, *owner, c.byref(count), items)
        return items

    call("zeInit", GPUS_ONLY)
    drivers = map(c.c_void_p, each("zeDriverGet", c.c_void_p()))
    handles = [c.c_void_p(one) for driver in drivers for one in each("zeDeviceGet", c.c_void_p(), driver)]
    for index, handle in enumerate(handles):
        device = Device(DEVICE_PROPERTIES)
        call("zeDeviceGetProperties", handle, c.byref(device))
        banks = each("zeDeviceGetMemoryProperties", Memory(MEMORY_PROPERTIES), handle)
        yield Gpu(
            index=index,
            name=device.name.decode(errors="replace"),
            vendor="intel",
            arch=f"0x{device.id:04x}",
            vram_mb=sum(bank.size for bank in banks) // MIB,
            uuid=f"GPU-{bytes(device.uuid).hex()}",
            unified=bool(device.flags & INTEGRATED),
        )
