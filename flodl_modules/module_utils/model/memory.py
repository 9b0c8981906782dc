"""An upper estimate of a stage's peak memory. The runtime keeps to the sizes named here."""

from __future__ import annotations

import functools
from typing import NamedTuple

from .architecture import Architecture
from .precision import GROUP, Precision
from .tensors import layer_shapes

CACHE_BLOCK = 32  # positions in one block of the KV cache
PREFILL_CHUNK = 256  # positions in one step
LOAD_BLOCK = 8 << 20  # bytes that reading and packing a checkpoint take at once
WIDENED_ROWS = 256  # rows of a narrow matrix that a product holds in f32 at once
TORCH_BYTES = 400_000_000  # Python, torch and the code that its kernels page in
GPU_BUILD_BYTES = 500_000_000  # more host RAM where torch is a GPU build, even if no GPU is used
GPU_HOST_BYTES = 1_200_000_000  # more again once a GPU's driver and libraries are at work
GPU_CONTEXT_BYTES = 800_000_000  # on the GPU: the context, kernels and the libraries' workspaces
_SAMPLING_BYTES = 64  # per entry of the vocabulary: one row's order and running sums


class Footprint(NamedTuple):
    ram: int
    vram: int


def blocks_for(positions: int) -> int:
    """The blocks of the KV cache that hold this many positions."""
    return -(-positions // CACHE_BLOCK)


def weight_bytes(arch: Architecture, start: int, stop: int, precision: Precision) -> int:
    """The weights of layers start:stop, with the embedding and the head if they go with these layers."""
    layer, table = _unit_bytes(arch, precision)
    first, last = start == 0, stop == arch.layers
    tables = int(first or last) if arch.tied else first + last
    return (stop - start) * layer + tables * table + last * arch.hidden * 4


def stage_footprint(
    arch: Architecture,
    start: int,
    stop: int,
    *,
    precision: Precision,
    context: int,
    max_requests: int,
    kv_cache: str = "device",
    gpu_layers: int = 0,
    gpu_build: bool = False,
    kv_bytes_per_layer_token: int | None = None,
) -> Footprint:
    """The bytes that a stage with layers start:stop stays under. Its first `gpu_layers` are on a GPU.

    `gpu_build` says that the host's torch is built for a GPU. It is implied by `gpu_layers`.
    `kv_bytes_per_layer_token` can only raise the cache's size, or the result would be no bound.
    """
    per_token = max(kv_bytes_per_layer_token or 0, 2 * arch.kv_heads * arch.head_dim * precision.cache_width)
    layer_cache, states = _padded(context) * per_token, context * arch.hidden * 4
    border = min(stop, start + gpu_layers)

    def part(begin: int, end: int, keeps_cache: bool) -> int:
        if begin == end:
            return 0
        cache = layer_cache * ((end - begin) * max_requests if keeps_cache else 1)  # else one is lent
        logits = (end == arch.layers) * arch.vocab * (8 * max_requests + _SAMPLING_BYTES)
        step = _step_bytes(arch, context, precision)
        return weight_bytes(arch, begin, end, precision) + cache + logits + step

    ram = TORCH_BYTES + LOAD_BLOCK + part(border, stop, kv_cache != "none")
    ram += (kv_cache == "none") * (max_requests + 1) * states  # each request's inputs, and a working copy
    if border == start:
        return Footprint(ram + gpu_build * GPU_BUILD_BYTES, 0)
    ram += GPU_BUILD_BYTES + GPU_HOST_BYTES
    ram += (kv_cache == "host") * (border - start) * max_requests * layer_cache
    ram += (border == arch.layers) * arch.vocab * (4 * max_requests + _SAMPLING_BYTES)
    return Footprint(ram, GPU_CONTEXT_BYTES + part(start, border, kv_cache == "device"))


@functools.lru_cache(maxsize=64)
def _unit_bytes(arch: Architecture, precision: Precision) -> tuple[int, int]:
    """One layer, and the embedding or the head. Norms and biases may be widened to f32."""

    def size(held: Precision, shape: tuple[int, ...]) -> int:
        return held.tensor_bytes(list(map(_padded, shape))) if len(shape) == 2 else 4 * shape[0]

    layer = sum(size(precision, shape) for shape in layer_shapes(arch).values())
    return layer, size(precision.tables, (arch.vocab, arch.hidden))


def _padded(count: int) -> int:
    """The kernels round rows, columns and the context up to whole groups."""
    return -(-count // GROUP) * GROUP


def _step_bytes(arch: Architecture, context: int, held: Precision) -> int:
    """What one prefill chunk needs while it passes through a layer."""
    chunk = min(PREFILL_CHUNK, context)
    activations = chunk * (8 * arch.hidden + 8 * arch.heads * arch.head_dim + 6 * arch.intermediate) * 4
    masks = chunk * context * (2 * (arch.heads // arch.kv_heads) * 4 + 8)
    widened = WIDENED_ROWS * max(arch.hidden, arch.intermediate, arch.heads * arch.head_dim) * 4
    widened *= 4 if held.element else held.bits < 32  # unpacking has temporaries
    cache = (held.cache_width < 4) * 2 * arch.kv_heads * context * arch.head_dim * 4  # a layer's, in f32
    return activations + masks + widened + cache
