"""Reading a stage's tensors from safetensors files.

The safetensors library maps a file and converts whole tensors, so a stage would briefly hold its
largest tensor twice. Reading in blocks keeps the peak while loading to one block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.tensors import precision_of, require_tensors

from .formats.pack import measure_scale, narrowed
from .formats.packed import Packed
from .formats.quantized import Weight
from .stored import StoredTensor, packed_parts

_TYPES = {
    "U8": torch.uint8,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}

Progress = Callable[[int, int], None]


def load_tensors(
    found: Mapping[str, StoredTensor],
    wanted: Mapping[str, tuple[int, ...]],
    precision: Precision,
    device: torch.device,
    progress: Progress,
) -> dict[str, Weight]:
    """`found` is the index for the same precision."""
    require_tensors(wanted, {name: (stored.dtype, stored.shape) for name, stored in found.items()})
    formats = {
        name: precision_of(name, precision).for_type(found[name].dtype, wanted[name]) for name in wanted
    }
    done, total = 0, sum(formats[name].tensor_bytes(shape) for name, shape in wanted.items())
    told = 0
    tensors: dict[str, Weight] = {}
    for name, shape in wanted.items():
        stored, held = found[name], formats[name]
        if held.packs(shape):
            tensors[name], filling = _packed(name, stored, held, device)
        else:
            tensors[name] = plain = torch.empty(shape, dtype=_TYPES[held.dtype.upper()], device=device)
            filling = _copy(stored, plain)
        for size in filling:
            done += size
            if done - told >= LOAD_BLOCK // 8 or done == total:
                progress(told := done, total)
    return tensors


def _packed(
    name: str, stored: StoredTensor, held: Precision, device: torch.device
) -> tuple[Packed, Iterator[int]]:
    """An empty matrix, and the steps that fill it."""
    layout = packed_parts(held, stored.shape).values()
    parts = [torch.empty(shape, dtype=_TYPES[kind], device=device) for kind, shape in layout]
    scale = stored.tensor_scale if stored.parts else measure_scale(name, stored, held)

    def fill() -> Iterator[int]:
        if stored.parts:
            for source, part in zip(stored.parts, parts, strict=True):
                yield from _copy(source, part)
            return
        row = 0
        for pieces in narrowed(name, stored, held, scale):
            for piece, part in zip(pieces, parts, strict=True):
                part[row : row + len(piece)] = torch.from_numpy(piece)
                yield piece.nbytes
            row += len(pieces[0])

    rows, columns = len(parts[0]), stored.shape[-1]
    return Packed(held, (rows, columns), parts[0], parts[1] if held.block else None, scale), fill()


def _copy(stored: StoredTensor, target: Tensor) -> Iterator[int]:
    kind, flat, at = _TYPES[stored.dtype], target.view(math.prod(stored.shape)), 0
    for block in stored.blocks(LOAD_BLOCK // 2, kind.itemsize):
        numbers = torch.frombuffer(block, dtype=kind)
        yield flat[at : at + len(numbers)].copy_(numbers).nbytes
        at += len(numbers)
