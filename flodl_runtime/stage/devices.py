"""The cluster file's devices as torch's. A node sees only its own GPUs: "cuda:1" is its second."""

from __future__ import annotations

import functools
import resource
from pathlib import Path

import torch

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.looks import numbers, read
from flodl_modules.module_utils.model.memory import IDLE_SHARE
from flodl_modules.module_utils.system.gpus.gpu import VULKAN
from flodl_modules.module_utils.system.hardware import memory

from .vulkan import ggml

GPU_BUILD = bool(torch.version.cuda or torch.version.hip or torch.version.xpu)


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if name == VULKAN:  # its hidden states are in RAM
        ggml.chosen_gpu()
        return torch.device("cpu")
    family, _, index = name.partition(":")
    number = int(index or 0)
    kind, built = {
        "cuda": ("cuda", torch.version.cuda),
        "rocm": ("cuda", torch.version.hip),
        "metal": ("mps", torch.backends.mps.is_built()),
        "oneapi": ("xpu", torch.version.xpu),
    }[family]
    if not built:
        why = f"torch {torch.__version__} is not built for it"
    elif not (module := torch.get_device_module(kind)).is_available() or module.device_count() <= number:
        why = "torch finds no such GPU"
    else:
        return torch.device(kind, number)
    fix = "Check the GPU and its driver with `fdl-deploy probe`, or set the node's device to cpu."
    raise refuse("device-missing", f"The node's device is {name}, but {why}.", fix, permanent=True)


@functools.cache
def idle_cards(kind: str, most: int | None) -> tuple[str, ...]:
    """The CUDA or ROCm cards that no other program uses, until they have `most` bytes free together.

    Integrated graphics do not count. The first answer stays, as this process then fills the cards.
    """
    choose_device(kind)
    cards: list[str] = []
    taken = 0
    for index in range(torch.cuda.device_count()):
        if (most is None or taken < most) and not torch.cuda.get_device_properties(index).is_integrated:
            free, total = torch.cuda.mem_get_info(index)
            if free >= IDLE_SHARE * total:
                cards.append(f"{kind}:{index}")
                taken += free
    return tuple(cards)


def gpu_name(device: torch.device) -> str:
    return (
        "Apple GPU" if device.type == "mps" else str(torch.get_device_module(device).get_device_name(device))
    )


def capacity(name: str) -> int:
    """The memory of a device that this process holds or could take."""
    if name == VULKAN:
        return ggml.capacity()
    device = choose_device(name)
    if device.type == "cpu":
        own = numbers(read(Path("/proc/self/status"))).get("VmRSS", 0) * 1024
        own = own or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS has only the peak, in bytes
        return own + (memory(Path("/")) or {}).get("available", 0)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    module = torch.get_device_module(device)
    return int(module.mem_get_info(device)[0] + module.memory_reserved(device))


def finish(device: torch.device) -> None:
    """Wait for the work given to a GPU, but not for a link's, which has a stream of its own."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


def empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
