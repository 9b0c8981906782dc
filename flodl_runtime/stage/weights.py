"""Reading a stage's tensors from safetensors files.

The safetensors library maps a file and converts whole tensors, so a stage would briefly hold its
largest tensor twice. Reading in blocks keeps the peak while loading to one block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch

from flodl_modules.module_utils.model.logical import is_kept
from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.tensors import precision_of, require_tensors

from .formats.compose import compose
from .formats.decode import TYPES, fill
from .formats.pack import measure_scale, narrowed
from .formats.packed import Packed
from .formats.quantized import Weight
from .stored import StoredTensor, packed_parts

Progress = Callable[[int, int], None]


def load_tensors(
    found: Mapping[str, StoredTensor],
    wanted: Mapping[str, tuple[int, ...]],
    precision: Precision,
    device: torch.device,
    progress: Progress,
    hold: Callable[[str, Weight], Weight] = lambda name, weight: weight,
) -> dict[str, Weight]:
    """Load the wanted tensors. `found` is the index for the same precision.

    A quantised stack of experts loads as one tall matrix. `hold` may move each tensor once it is read.
    """
    require_tensors(wanted, {name: (stored.dtype, stored.shape) for name, stored in found.items()})
    sizes = {name: _held_bytes(found[name], precision_of(name, precision)) for name in wanted}
    done, total, told = 0, sum(sizes.values()), 0
    tensors: dict[str, Weight] = {}
    for name, shape in wanted.items():
        stored, asked = found[name], precision_of(name, precision)
        held = asked.for_type(stored.dtype, shape)
        if stored.logical:
            tensors[name] = compose(name, stored.logical, stored.sources, asked, device)
            filling = iter([sizes[name]])
        elif held.packs(shape):
            tensors[name], filling = _packed(name, stored, held, device)
        else:
            tensors[name] = plain = torch.empty(shape, dtype=TYPES[held.dtype.upper()], device=device)
            filling = fill(plain, stored)
        for size in filling:
            done += size
            if done - told >= LOAD_BLOCK // 8 or done == total:
                progress(told := done, total)
        tensors[name] = hold(name, tensors[name])
    return tensors


def _held_bytes(stored: StoredTensor, precision: Precision) -> int:
    plain, logical = precision.for_type(stored.dtype, stored.shape).tensor_bytes(stored.shape), stored.logical
    if logical and is_kept(logical.bits, precision):
        return logical.kept_bytes + (0 if logical.bits else plain)
    return plain


def _packed(
    name: str, stored: StoredTensor, held: Precision, device: torch.device
) -> tuple[Packed, Iterator[int]]:
    """An empty matrix, and the steps that fill it."""
    layout = packed_parts(held, stored.shape).values()
    parts = [torch.empty(shape, dtype=TYPES[kind], device=device) for kind, shape in layout]
    scale = stored.tensor_scale if stored.parts else measure_scale(name, stored, held)

    def steps() -> Iterator[int]:
        if stored.parts:
            for source, part in zip(stored.parts, parts, strict=True):
                yield from fill(part, source)
            return
        row = 0
        for pieces in narrowed(name, stored, held, scale):
            for piece, part in zip(pieces, parts, strict=True):
                part[row : row + len(piece)] = torch.from_numpy(piece)
                yield piece.nbytes
            row += len(pieces[0])

    rows, columns = len(parts[0]), stored.shape[-1]
    return Packed(held, (rows, columns), parts[0], parts[1] if held.block else None, scale), steps()
