"""What a device can do at best, and the least that a model asks of it."""

import contextlib
import functools
import math
import time
from collections.abc import Callable

import torch

from flodl_modules.module_utils.model.architecture import LlamaArchitecture
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.tensors import layer_shapes
from flodl_runtime.stage import devices


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 10) -> float:
    times = []
    for _ in range(5):
        devices.finish(device)
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        devices.finish(device)
        times.append((time.perf_counter() - began) / repeats)
    return min(times)


def bandwidth(device: torch.device) -> float:
    """Bytes a second, of the fastest of several readers. On a card, our own product is one of them."""
    numbers = torch.randn(
        1 << (19 if device.type == "cuda" else 10), 4096, dtype=torch.bfloat16, device=device
    )
    half, row = len(numbers) // 2, numbers[:1].clone()
    readers = [numbers.sum, lambda: row @ numbers.T, lambda: numbers[:half].copy_(numbers[half:])]
    times = [best_seconds(reader, device) for reader in readers]
    if device.type == "cuda":
        with contextlib.suppress(Exception):  # a stage will say why the kernels do not run
            from flodl_runtime.stage.gpu.launch import Launcher
            from flodl_runtime.stage.gpu.matrix import Matrix

            times.append(best_seconds(functools.partial(Matrix([numbers], Launcher(device)), row), device))
    return numbers.nbytes / min(times)


def arithmetic(device: torch.device) -> float:
    """Operations a second in a large product of random numbers."""
    size, kind = (8192, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    a, b = torch.randn(2, size, size, dtype=kind, device=device)
    return 2 * size**3 / best_seconds(lambda: a @ b.T, device)


def decode_bytes(arch: LlamaArchitecture, precision: Precision, position: int) -> int:
    """What one token must read: the layers, the head and the cache. Of the embedding it reads one row."""
    layer = sum(map(precision.tensor_bytes, layer_shapes(arch).values()))
    cache = position * 2 * arch.kv_heads * arch.head_dim * precision.cache_width
    return arch.layers * (layer + cache) + precision.tables.tensor_bytes((arch.vocab, arch.hidden))


def prefill_operations(arch: LlamaArchitecture, positions: int) -> int:
    """The layers' products and causal attention, and the head for the last position."""
    products = 2 * positions * sum(math.prod(shape) for shape in layer_shapes(arch).values() if shape[1:])
    attention = 2 * positions * (positions + 1) * arch.heads * arch.head_dim
    return arch.layers * (products + attention) + 2 * arch.vocab * arch.hidden
