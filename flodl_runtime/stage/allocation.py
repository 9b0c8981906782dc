"""How a stage uses its memory: the layers on each device, and the size of the KV cache."""

from __future__ import annotations

import bisect
import gc
import itertools
import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from flodl_modules.module_utils.base.findings import MEMORY_FAULTS
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.cuts import cut_before
from flodl_modules.module_utils.model.memory import (
    CACHE_BLOCK,
    RAM_SHARE,
    TUNED_GPUS,
    VRAM_SHARE,
    Footprint,
    divide_layers,
    pool_sizes,
    stage_footprint,
)

from ..process import is_out_of_memory, log
from ..protocol import Range
from . import devices
from .config import StageConfig

Share = tuple[str, Range]  # a device, such as "cpu", "cuda" or "cuda:1", and its layers
T = TypeVar("T")


def cards(config: StageConfig) -> list[str]:
    """The node's GPUs, in the order in which the layers go over them."""
    kind = config.devices[0]
    if len(config.card_layers) > 1:
        return [f"{kind}:{index}" for index in range(len(config.card_layers))]
    if config.layers is None and kind in TUNED_GPUS:  # it dials in, so no plan has chosen them
        return list(devices.idle_cards(kind, config.max_ram)) or [kind]
    return [] if kind == "cpu" else [kind]


def shares(config: StageConfig, layers: Range) -> list[Share]:
    """Each device's layers: `gpu_layers` go over the cards, and the rest on the CPU."""
    (start, stop), names = layers, cards(config)
    whole = len(config.devices) == 1 or config.gpu_layers is None
    border = stop if whole else min(stop, start + (config.gpu_layers or 0))
    border = cut_before(config.architecture, border)
    counts = [border - start] * len(names)
    if len(names) > 1 and layers == config.layers:
        counts = list(config.card_layers)
    elif len(names) > 1:
        capacities = list(map(devices.capacity, names))
        counts = [
            *divide_layers(config.architecture, start, border, capacities, config.precision, config.context)
        ]
    cuts = [*itertools.accumulate([start, *counts]), stop]
    parts = zip([*names, "cpu"], itertools.pairwise(cuts), strict=True)
    return [(device, part) for device, part in parts if part[0] < part[1]]


def has_capacity(config: StageConfig, layers: Range, draft: Architecture) -> bool:
    """Whether a draft model fits beside these layers and the floor of their cache."""
    parts, cap = shares(config, layers), config.max_ram or math.inf
    need = _footprint(config, parts, pool_sizes(config.context, config.max_requests)[0], draft)
    capacities = [devices.capacity(device) for device, _ in parts if device != "cpu"]
    on_cards = need.vram <= cap and all(map(operator.le, need.cards, capacities))
    return on_cards and need.ram <= min(cap, devices.capacity("cpu") - config.reserve)


def allocate_cache(
    config: StageConfig, parts: Sequence[Share], build: Callable[[int], T], draft: Architecture | None = None
) -> tuple[int, T]:
    """The blocks in the KV cache, and what `build` makes of so many. Where memory runs out it tries fewer.

    It starts from half as many for each earlier process of this stage that has run out, as in a step.
    """
    floor = pool_sizes(config.context, config.max_requests)[0]
    blocks = max(floor, cache_blocks(config, parts, draft) >> int(os.environ.get(MEMORY_FAULTS, 0)))
    while True:
        try:
            built = build(blocks)
        except Exception as error:
            if blocks == floor or not is_out_of_memory(error):
                raise
        else:
            log.info("The KV cache holds %d tokens.", blocks * CACHE_BLOCK)
            return blocks, built
        log.warning("There is no memory for a KV cache of %d tokens.", blocks * CACHE_BLOCK)
        blocks = max(floor, blocks // 2)
        gc.collect()
        for device, _ in parts:
            devices.empty_cache(devices.choose_device(device))


def cache_blocks(config: StageConfig, parts: Sequence[Share], draft: Architecture | None = None) -> int:
    """The size of the KV cache, once the weights are loaded: as planned, if that much memory is still free.

    Only the plan knows what the machine's other stages will take, so with other layers a stage stays within
    the bytes that it was planned. With no plan it takes a share of what is free. It never takes less than
    the floor.
    """
    sizes = pool_sizes(config.context, config.max_requests)
    floor = _footprint(config, parts, sizes[0], draft)
    ram = devices.capacity("cpu") - config.reserve
    capacities = [devices.capacity(device) for device, _ in parts if device != "cpu"]
    if config.cache_blocks and config.layers:
        its_draft = config.draft.architecture if config.draft else None
        planned = _footprint(config, shares(config, config.layers), config.cache_blocks, its_draft)
        caps: list[float] = [planned.ram, planned.vram]  # which the planner has kept under max_ram
    else:
        caps = [config.max_ram or math.inf] * 2
        ram = floor.ram + int(RAM_SHARE * (ram - floor.ram))
        capacities = [
            need + int(VRAM_SHARE * (capacity - need))
            for need, capacity in zip(floor.cards, capacities, strict=True)
        ]
    limits = [min(ram, caps[0]), caps[1], *capacities]

    def too_large(blocks: int) -> bool:
        size = _footprint(config, parts, blocks, draft)
        needs = zip((size.ram, size.vram, *size.cards), (floor.ram, floor.vram, *floor.cards), strict=True)
        return any(need > max(limit, least) for (need, least), limit in zip(needs, limits, strict=True))

    return sizes[bisect.bisect_left(sizes, True, key=too_large) - 1]


def _footprint(
    config: StageConfig, parts: Sequence[Share], blocks: int, draft: Architecture | None
) -> Footprint:
    return stage_footprint(
        config.architecture,
        parts[0][1][0],
        parts[-1][1][1],
        precision=config.precision,
        context=config.context,
        max_requests=config.max_requests,
        blocks=blocks,
        kv_cache=config.kv_cache,
        device=config.devices[0],
        gpu_layers=[stop - start for device, (start, stop) in parts if device != "cpu"],
        gpu_build=devices.GPU_BUILD,
        draft=draft,
    )
