"""PyTorch's builds of torch, and the GPUs that each drives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Collection, Mapping, Sequence


@dataclass(frozen=True)
class Build:
    """One of PyTorch's builds of torch, by its published support matrix."""

    vendor: str | None
    wheel_bytes: float  # about what it takes to download, with all that it needs
    installed_bytes: float
    driver: tuple[int, ...] = ()  # the oldest NVIDIA driver that runs it
    capabilities: range = range(0)  # 86 is compute capability 8.6


BUILDS = {  # of one vendor, the best comes first
    "cpu": Build(None, 0.3e9, 1.2e9),
    "cu130": Build("nvidia", 3.0e9, 6.0e9, (580,), range(75, 1000)),
    "cu126": Build("nvidia", 3.5e9, 7.0e9, (525, 60, 13), range(50, 100)),
    "rocm7.2": Build("amd", 6.5e9, 16.0e9),
    "xpu": Build("intel", 2.5e9, 8.0e9),
    "mps": Build("apple", 0.2e9, 0.8e9),  # the one build that there is for macOS
}


def drives(build: Build, gpu: Mapping[str, Any]) -> bool:
    if build.vendor != gpu["vendor"]:
        return False
    if build.vendor != "nvidia":
        return True
    driver = tuple(int(part) for part in (gpu.get("driver") or "").split(".") if part.isdigit())
    capability = int("".join(filter(str.isdigit, gpu["arch"])))
    return capability in build.capabilities and (not driver or driver >= build.driver)


def best_build(names: Collection[str], gpus: Sequence[Mapping[str, Any]]) -> str | None:
    """Of the builds named, the best that drives all these GPUs. Any of them runs on a CPU."""
    fitting = (name for name, build in BUILDS.items() if all(drives(build, gpu) for gpu in gpus))
    return next((name for name in fitting if name in names), None)
