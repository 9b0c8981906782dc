"""PyTorch's builds of torch, and the GPUs that each drives."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Collection, Mapping, Sequence

from .gpus.gpu import VULKAN, Gpu
from .variants import ROCM_ARCHS, coverage, driver_suffices, gfx_override

ANY = "*"


@dataclass(frozen=True)
class Build:
    """One of PyTorch's builds of torch, by its published support matrix."""

    vendor: str | None
    wheel_bytes: float  # about what it takes to download, with all that it needs
    installed_bytes: float
    archs: Mapping[str, str] = field(default_factory=dict)  # those that it has kernels for, by the host's CPU
    cuda: str | None = None


# Of one vendor, the best comes first. cu129 is for Blackwell on drivers that are too old for CUDA 13.
BUILDS = {
    "cpu": Build(None, 0.3e9, 1.2e9),
    "cu130": Build(
        "nvidia",
        3.0e9,
        6.0e9,
        {"x86_64": "7.5 8.0 8.6 9.0 10.0 12.0+PTX", "aarch64": "8.0 9.0 10.0 11.0 12.0+PTX"},
        "13.0",
    ),
    "cu126": Build(
        "nvidia", 3.5e9, 7.0e9, {"x86_64": "5.0 6.0 7.0 7.5 8.0 8.6 9.0", "aarch64": "8.0 9.0"}, "12.6"
    ),
    "cu129": Build(
        "nvidia",
        4.5e9,
        9.0e9,
        {"x86_64": "7.5 8.0 8.6 9.0 10.0 12.0", "aarch64": "8.0 9.0 10.0 12.0"},
        "12.9",
    ),
    "rocm7.2": Build("amd", 6.5e9, 16.0e9, {"x86_64": ROCM_ARCHS}),
    "xpu": Build("intel", 2.5e9, 8.0e9, {"x86_64": ANY}),
    "mps": Build("apple", 0.2e9, 0.8e9),  # the one build that there is for macOS
}


# For the builds of other releases: the most that any has had for its CUDA. The built torch is then asked.
_OTHER_CUDAS = {
    (11, 0): {"x86_64": "3.7 5.0 6.0 7.0 7.5 8.0 8.6 9.0"},
    (12, 0): BUILDS["cu126"].archs,
    (12, 8): {"x86_64": "7.0 7.5 8.0 8.6 9.0 10.0 12.0", "aarch64": "8.0 9.0 10.0 12.0"},
    (13, 0): BUILDS["cu130"].archs,
}


def build_named(name: str) -> Build | None:
    """The build that PyTorch names so, in any release."""
    if name in BUILDS:
        return BUILDS[name]
    if cuda := re.fullmatch(r"cu(1[1-9])([0-9])", name):
        archs = _OTHER_CUDAS[max(one for one in _OTHER_CUDAS if one <= (int(cuda[1]), int(cuda[2])))]
        return replace(BUILDS["cu126"], archs=archs, cuda=f"{cuda[1]}.{cuda[2]}")
    return BUILDS["rocm7.2"] if re.fullmatch(r"rocm[0-9.]+", name) else None


def drives(build: Build, gpu: Mapping[str, Any]) -> bool:
    """Whether the build has kernels for this GPU of a probe's report, and its driver can run them."""
    if gpu["vendor"] == VULKAN:  # ggml drives it, beside any build
        return True
    if not _has_kernels(build, gpu):
        return False
    return not (build.cuda and gpu.get("driver")) or driver_suffices(gpu["driver"], build.cuda or "")


def _has_kernels(build: Build, gpu: Mapping[str, Any]) -> bool:
    if build.vendor != gpu["vendor"]:
        return False
    archs = build.archs.get(gpu.get("machine", "x86_64"), "") if build.archs else ANY
    return archs == ANY or bool(coverage(archs, card_of(gpu)))


def card_of(gpu: Mapping[str, Any]) -> Gpu:
    return Gpu(0, "", gpu["vendor"], gpu["arch"], 0, runs_as=gpu.get("runs_as"))


def best_build(names: Collection[str], gpus: Sequence[Mapping[str, Any]]) -> str | None:
    """Of the builds named, the best that drives all these GPUs. Any of them runs on a CPU."""
    builds = {name: build_named(name) for name in (*BUILDS, *names) if name in names}
    return next((name for name, one in builds.items() if one and all(drives(one, gpu) for gpu in gpus)), None)


def described(gpus: Sequence[Mapping[str, Any]]) -> str:
    names = (f"{gpu['name']} ({gpu['arch']}, driver {gpu.get('driver') or 'unknown'})" for gpu in gpus)
    return ", ".join(dict.fromkeys(names))


def remedy(gpus: Sequence[Mapping[str, Any]]) -> str:
    """What to do about GPUs that no one build drives."""
    if any(all(_has_kernels(build, gpu) for gpu in gpus) for build in BUILDS.values()):
        return "Upgrade the driver to branch 580 or newer, or use the CPU."
    lost = [gpu for gpu in gpus if not any(_has_kernels(build, gpu) for build in BUILDS.values())]
    if not lost:
        return "Use GPUs of one kind, or the CPU."
    if override := gfx_override([card_of(gpu) for gpu in gpus]):
        return f"Set HSA_OVERRIDE_GFX_VERSION={override} in `env`."
    archs = ", ".join(dict.fromkeys(gpu.get("runs_as") or gpu["arch"] for gpu in lost))
    return f"PyTorch publishes no kernels for {archs} on this platform. Use other GPUs, or the CPU."
