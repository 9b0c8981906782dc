"""The cluster file's devices as torch's. A node sees only its own GPU, so that is always the first."""

from __future__ import annotations

import torch

from flodl_modules.module_utils.base.findings import refuse


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    kind, built = {
        "cuda": ("cuda", torch.version.cuda),
        "rocm": ("cuda", torch.version.hip),
        "metal": ("mps", torch.backends.mps.is_built()),
        "oneapi": ("xpu", torch.version.xpu),
    }[name]
    if not built:
        why = f"torch {torch.__version__} is not built for it"
    elif not torch.get_device_module(kind).is_available():
        why = "torch finds no such GPU"
    else:
        return torch.device(kind, 0)
    fix = "Check the GPU and its driver with `fdl-deploy probe`, or set the node's device to cpu."
    raise refuse("device-missing", f"The node's device is {name}, but {why}.", fix, permanent=True)


def gpu_name(device: torch.device) -> str:
    return (
        "Apple GPU" if device.type == "mps" else str(torch.get_device_module(device).get_device_name(device))
    )


def gpu_room(device: torch.device) -> int:
    """The memory that this process holds or could take."""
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
