"""What a Vulkan stage runs on, and what it can hold. The planner and the stage both go by this."""

from __future__ import annotations

from .architecture import Architecture, LlamaArchitecture
from .precision import Precision, parse_precision

GGML_BUILD = "9222"  # of llama.cpp. ggml has no stable ABI, so `stage/vulkan/ggml.py` fits this one alone.
PACKAGE = "flodl_ggml"  # holds the libraries in a host's environment
LIBRARIES = ("libggml-base.so.0", "libggml-vulkan.so.0")
PRECISIONS = ("f32", "f16", "bf16", "int8", "int4", "mxfp4", "stored")  # ggml has a type for their matrices
SEEN_STEP = 256  # the positions that a request attends to are padded to a multiple of this
GATHERED = 4096  # the most positions that several requests gather from the cache at once
DRIVER_BYTES = 500_000_000  # of RAM, for ggml, the driver and its compiler


def holds(precision: Precision) -> bool:
    """Whether ggml holds weights of this precision in their own size, and computes as it says."""
    return any(
        (one.storage, one.cache) == (precision.storage, precision.cache)
        for one in map(parse_precision, PRECISIONS)
    )


def runs_layers(arch: Architecture) -> bool:
    """Whether whole layers run on the device. If not, only products do, and the KV cache is in RAM."""
    return isinstance(arch, LlamaArchitecture) and arch.head_dim % 8 == 0  # as ggml's attention needs


def gathered_bytes(arch: Architecture, context: int) -> int:
    """The device's memory for the keys and values that one call of attention reads, in f32."""
    if not (isinstance(arch, LlamaArchitecture) and runs_layers(arch)):
        return 0
    return max(context + SEEN_STEP, GATHERED) * 2 * arch.kv_heads * arch.head_dim * 4
