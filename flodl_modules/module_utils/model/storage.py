"""How a unit lies on a node's disk: at the node's precision, but never wider than in the checkpoint."""

from __future__ import annotations

import math
from typing import Mapping, Protocol

from .precision import Precision, as_precision
from .tensors import EMBED, HEAD

VERSION = 1  # of the files that hold narrowed tensors
ITEM_BYTES = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_HEADER_BYTES = 8192


class TensorInfo(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


def precision_of(name: str, precision: Precision) -> Precision:
    return precision.tables if name in (EMBED, HEAD) else precision


def raw_bytes(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape) * ITEM_BYTES[tensor.dtype]


def narrowings(tensors: Mapping[str, TensorInfo], precision: Precision) -> dict[str, Precision]:
    """The matrices that this precision makes smaller, and how each is then held."""
    formats = {name: precision_of(name, precision) for name in tensors}
    return {
        name: formats[name]
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and formats[name].tensor_bytes(tensor.shape) < raw_bytes(tensor)
    }


def file_stem(unit: str, tensors: Mapping[str, TensorInfo], precision: Precision | str) -> str:
    """`layer-3` for the checkpoint's own tensors, else such as `layer-3.e2m1-e8m0.v1`."""
    held = next(iter(narrowings(tensors, as_precision(precision)).values()), None)
    return f"{unit}.{held.storage}.v{VERSION}" if held else unit


def unit_of(stem: str) -> str:
    return stem.partition(".")[0]


def file_bytes(tensors: Mapping[str, TensorInfo], precision: Precision | str) -> int:
    """At least the size of the unit's file."""
    held = narrowings(tensors, as_precision(precision))
    return _HEADER_BYTES + sum(
        held[name].tensor_bytes(tensor.shape) if name in held else raw_bytes(tensor)
        for name, tensor in tensors.items()
    )
