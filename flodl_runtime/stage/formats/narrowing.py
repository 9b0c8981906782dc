"""From a checkpoint's tensor to a narrower one, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.storage import ITEM_BYTES

from ..stored import StoredTensor
from .codec import pack_rows, scale_of_tensor
from .elements import Floats

_ELEMENTS = 1 << 15  # at once: the temporaries then stay in the processor's cache
_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def measure_scale(name: str, stored: StoredTensor, precision: Precision) -> float:
    """The tensor's scale. Where the format has one, this reads the whole matrix."""
    if not precision.tensor_scale:
        return 1.0
    return scale_of_tensor(precision, max(float(np.abs(rows).max()) for rows in _finite(name, stored)))


def narrowed(
    name: str, stored: StoredTensor, precision: Precision, scale: float
) -> Iterator[list[NDArray[Any]]]:
    """For each run of rows: its codes and any scales, or its numbers in the plain type."""
    if precision.element:
        for rows in _finite(name, stored):
            yield [part for part in pack_rows(precision, rows, scale) if part is not None]
    else:
        for rows in _rows(stored):
            with np.errstate(over="ignore"):
                plain = (
                    _bf16(rows) if precision.dtype == "bf16" else rows.astype(_TYPES[precision.dtype.upper()])
                )
            yield [plain]


def _bf16(rows: Floats) -> NDArray[np.uint16]:
    bits = rows.view(np.uint32)
    return np.where(np.isnan(rows), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _rows(stored: StoredTensor) -> Iterator[Floats]:
    columns, width = math.prod(stored.shape[1:]), ITEM_BYTES[stored.dtype]
    for block in stored.blocks(_ELEMENTS * width, columns * width):
        if stored.dtype == "BF16":
            numbers = np.left_shift(np.frombuffer(block, "<u2"), 16, dtype=np.uint32).view(np.float32)
        else:
            with np.errstate(over="ignore"):
                numbers = np.frombuffer(block, _TYPES[stored.dtype]).astype(np.float32, copy=False)
        yield numbers.reshape(-1, columns)


def _finite(name: str, stored: StoredTensor) -> Iterator[Floats]:
    for rows in _rows(stored):
        if not np.isfinite(rows).all():
            for _ in stored.blocks(_ELEMENTS):  # raises if the cause is damage to this copy
                pass
            cause = f"The checkpoint's tensor {name} holds infinity or NaN, which cannot be packed."
            raise refuse("weights-not-finite", cause, "Use an undamaged checkpoint.", permanent=True)
        yield rows
