"""One GPU, and what each vendor's detection returns."""

from __future__ import annotations

import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence

from ...base.findings import Finding
from ...base.looks import entries, read

MIB = 1 << 20
VULKAN = "vulkan"  # a device's name, and the `vendor` of a GPU as Vulkan lists it, whoever made it
VENDOR_NAMES = {"nvidia": "NVIDIA", "amd": "AMD", "apple": "Apple", "intel": "Intel", VULKAN: "Vulkan"}
MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass
class Gpu:
    index: int  # among its vendor's GPUs, in the order of nvidia-smi, KFD, Level Zero or Vulkan
    name: str
    vendor: str
    arch: str  # sm_89, gfx942
    vram_mb: int
    uuid: str | None = None
    driver: str | None = None
    free_mb: int | None = None
    unified: bool = False  # its memory is the host's RAM
    offered: bool = True
    runs_as: str | None = None  # the arch that HSA_OVERRIDE_GFX_VERSION makes it claim
    machine: str = field(default_factory=platform.machine)  # its host's CPU: builds for Arm cover fewer GPUs
    memory_gbps: int | None = None  # the peak bandwidth of its own memory

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Gpu:
        return cls(**{key: value for key, value in data.items() if key != "sm"})

    def to_json(self) -> dict[str, Any]:
        known = {key: value for key, value in asdict(self).items() if value or key != "memory_gbps"}
        return {**known, "sm": self.arch if self.vendor == "nvidia" else ""}

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.arch})"


@dataclass
class Detected:
    gpus: list[Gpu] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    unusable: list[Gpu] = field(default_factory=list)  # seen, but kept out of `gpus` by a fault


def with_only(gpus: Sequence[Gpu], given: Mapping[str, str]) -> dict[str, str]:
    """The variables, with masks under which a job sees just these cards, in this order."""
    env = {name: value for name, value in given.items() if name not in MASKS}
    if gpus and gpus[0].vendor == "amd":
        env["ROCR_VISIBLE_DEVICES"] = ",".join(str(gpu.index) for gpu in gpus)
    else:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid or str(gpu.index) for gpu in gpus)
    return env


def cards_on_bus(root: Path, vendor_id: str) -> list[str]:
    """The PCI addresses of a vendor's display controllers and accelerators."""
    return [
        device.name
        for device in entries(root / "sys/bus/pci/devices")
        if read(device / "vendor").strip() == vendor_id
        and read(device / "class").startswith(("0x03", "0x12"))
    ]
