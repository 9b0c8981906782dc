"""Makes a model's matrix from several stored tensors: a quantised one, or one that an adapter changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from flodl_modules.module_utils.model.ggml import GgmlTensor
from flodl_modules.module_utils.model.logical import Logical, Lora, is_kept
from flodl_modules.module_utils.model.precision import Precision

from ..stored import StoredTensor, packed_parts
from .codec import pack_rows, scale_of_tensor
from .decode import TYPES, decode, read
from .ggml import read_ggml
from .pack import not_finite
from .packed import Packed
from .quantized import Quantized, Rows, Weight, widened

_ELEMENTS = 1 << 17  # that are converted at once


@dataclass(frozen=True)
class Update:
    """An adapter's change to a matrix: add `left @ right`, then give each row its `magnitude`, if any."""

    left: Tensor
    right: Tensor
    magnitude: Tensor | None

    @classmethod
    def read(cls, lora: Lora, stored: Mapping[str, StoredTensor], device: torch.device) -> Update:
        a, b = (read(stored[name], device).float() for name in (lora.a, lora.b))
        left, right = (a.T, b.T) if lora.is_transposed else (b, a)
        magnitude = read(stored[lora.magnitude], device).float() if lora.magnitude else None
        return cls(left * lora.scale, right, magnitude)

    def applied(self, wide: Tensor, rows: Rows) -> Tensor:
        wide = torch.addmm(wide, self.left[rows], self.right)
        if self.magnitude is None:
            return wide
        return wide.mul_((self.magnitude[rows] / wide.norm(dim=1))[:, None])


class Adapted(Quantized):
    """A matrix and its update, kept apart, as their sum would have to be rounded."""

    def __init__(self, base: Weight, update: Update) -> None:
        self._base, self._update, self.shape = base, update, (base.shape[0], base.shape[1])

    @property
    def device(self) -> torch.device:
        return self._base.device

    @property
    def nbytes(self) -> int:
        return self._base.nbytes + sum(one.nbytes for one in vars(self._update).values() if one is not None)

    def widen(self, rows: Rows = slice(None)) -> Tensor:
        return self._update.applied(widened(self._base, rows), rows)


def compose(
    name: str, tensor: Logical, stored: Mapping[str, StoredTensor], held: Precision, device: torch.device
) -> Weight:
    """The matrix as stored if `held` keeps it, else rounded once to `held`, with any update added."""
    source, kept = tensor.source, is_kept(tensor.bits, held)
    place = device if kept else torch.device("cpu")
    update = Update.read(tensor.lora, stored, place) if tensor.lora else None
    matrix: StoredTensor | Weight
    if isinstance(source, GgmlTensor):
        matrix = read_ggml(source, stored[source.parts[0]], place)
        if isinstance(matrix, Tensor) and matrix.ndim == 1:
            return matrix.to(device, TYPES[held.dtype.upper()])
    else:
        matrix = stored[source] if isinstance(source, str) else decode(source, stored, place)
    if kept:
        base = read(matrix, place) if isinstance(matrix, StoredTensor) else matrix
        return Adapted(base, update) if update else base

    def runs() -> Iterator[tuple[slice, Tensor]]:
        top = 0
        for wide in _runs(matrix):
            rows, top = slice(top, top + len(wide)), top + len(wide)
            yield rows, update.applied(wide, rows) if update else wide

    return rounded(name, runs, (math.prod(matrix.shape[:-1]), matrix.shape[-1]), held, device)


def rounded(
    name: str,
    runs: Callable[[], Iterator[tuple[slice, Tensor]]],
    shape: tuple[int, int],
    held: Precision,
    device: torch.device,
) -> Weight:
    """A matrix at a precision, from its rows in f32, which `runs` gives a few at a time."""
    if held.element:
        return _packed(name, runs, shape, held, device)
    plain = torch.empty(shape, dtype=TYPES[held.dtype.upper()], device=device)
    for rows, wide in runs():
        plain[rows] = wide
    return plain


def _runs(matrix: StoredTensor | Weight) -> Iterator[Tensor]:
    """All rows in f32, a few at a time."""
    columns = matrix.shape[-1]
    if not isinstance(matrix, StoredTensor):
        step = max(1, _ELEMENTS // columns)
        yield from (widened(matrix, slice(top, top + step)) for top in range(0, matrix.shape[0], step))
    else:
        kind = TYPES[matrix.dtype]
        for block in matrix.blocks(_ELEMENTS * kind.itemsize, columns * kind.itemsize):
            yield torch.frombuffer(block, dtype=kind).view(-1, columns).float()


def _packed(
    name: str,
    runs: Callable[[], Iterator[tuple[slice, Tensor]]],
    shape: tuple[int, int],
    held: Precision,
    device: torch.device,
) -> Packed:
    layout = packed_parts(held, shape).values()
    parts = [torch.empty(size, dtype=TYPES[kind], device=device) for kind, size in layout]
    scale = scale_of_tensor(held, max(float(w.abs().max()) for _, w in runs())) if held.tensor_scale else 1.0
    is_finite = True
    for rows, wide in runs():  # to the end, where damage to this copy is raised
        if is_finite := is_finite and bool(wide.isfinite().all()) and math.isfinite(scale):
            pieces = pack_rows(held, wide.contiguous().numpy(), scale)
            for part, piece in zip(parts, pieces, strict=False):
                part[rows] = torch.from_numpy(piece)
    if not is_finite:
        raise not_finite(name)
    return Packed(held, shape, parts[0], parts[1] if held.block else None, scale)
