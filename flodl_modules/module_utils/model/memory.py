"""An upper estimate of a stage's peak memory. The runtime keeps to the sizes named here."""

from __future__ import annotations

import math

from ..findings import refuse
from .architecture import Architecture
from .tensors import layer_shapes

WIDTHS = {"f32": 4, "f16": 2, "bf16": 2}
PREFILL_CHUNK = 256  # positions in one step
LOAD_BLOCK = 8 << 20  # bytes of a checkpoint in memory at once
WIDENED_ROWS = 256  # rows of a 16-bit matrix that a CPU holds in f32 at once
TORCH_BYTES = 400_000_000  # Python, torch and the code that its kernels page in
_SAMPLING_BYTES = 64  # per entry of the vocabulary: logits, their order, and running sums


def stage_memory(
    arch: Architecture, start: int, stop: int, *, precision: str, context: int, max_requests: int
) -> int:
    """Bytes of resident memory that a CPU stage with layers start:stop stays under."""
    if precision not in WIDTHS:
        cause = f"The runtime cannot hold weights at precision {precision}."
        raise refuse("unsupported-precision", cause, f"Use one of {', '.join(WIDTHS)}.", permanent=True)
    width, count = WIDTHS[precision], stop - start
    first, last = start == 0, stop == arch.layers
    tables = int(first or last) if arch.tied else first + last
    layer = sum(map(math.prod, layer_shapes(arch).values()))
    weights = (count * layer + tables * arch.vocab * arch.hidden + last * arch.hidden) * width
    cache = count * max_requests * 2 * arch.kv_heads * context * arch.head_dim * width
    sampling = last * arch.vocab * _SAMPLING_BYTES
    return TORCH_BYTES + LOAD_BLOCK + weights + cache + sampling + _step_bytes(arch, context, width)


def _step_bytes(arch: Architecture, context: int, width: int) -> int:
    """What one prefill chunk needs while it passes through a layer."""
    chunk = min(PREFILL_CHUNK, context)
    activations = chunk * (8 * arch.hidden + 8 * arch.heads * arch.head_dim + 6 * arch.intermediate) * 4
    masks = chunk * context * (2 * (arch.heads // arch.kv_heads) * width + 8)
    widened = WIDENED_ROWS * max(arch.hidden, arch.intermediate, arch.heads * arch.head_dim) * 4
    repacked = (
        2 * arch.kv_heads * context * arch.head_dim * width
    )  # 16-bit attention may copy a layer's cache
    return activations + masks + (widened + repacked if width < 4 else 0)
