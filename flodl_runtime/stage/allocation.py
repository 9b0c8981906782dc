"""How a stage uses its memory: the layers on each device, and the size of the KV cache."""

from __future__ import annotations

from flodl_modules.module_utils.model.memory import blocks_for

from .config import StageConfig


def shares(config: StageConfig, layers: tuple[int, int]) -> list[tuple[str, tuple[int, int]]]:
    """Each device's layers: `gpu_layers` on the first, and the rest on the second."""
    start, stop = layers
    whole = len(config.devices) == 1 or config.gpu_layers is None
    border = stop if whole else min(stop, start + (config.gpu_layers or 0))
    parts = zip(config.devices, [(start, border), (border, stop)], strict=False)
    return [(device, part) for device, part in parts if part[0] < part[1]]


def cache_blocks(config: StageConfig, layers: tuple[int, int]) -> int:
    """The size of the pool. It is asked once the weights are loaded."""
    return config.max_requests * blocks_for(config.context)
