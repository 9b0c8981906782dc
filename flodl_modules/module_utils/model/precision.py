"""The precisions that a node may have: how each holds a matrix, and in how many bytes."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Sequence

from ..base.findings import Refusal, refuse

WIDTHS = {"f32": 4, "f16": 2, "bf16": 2}
GROUP = 32  # a packed row is padded to a multiple of this many elements
SCALE_WIDTHS = {"e8m0": 1, "e4m3": 1, "f16": 2}
MX_BITS = 6  # up to this width, fNeXmY has MX scales


def as_matrix(shape: Sequence[int]) -> tuple[int, int] | None:
    """The rows and columns of a matrix, or of a stack of experts' matrices, whose rows count through.

    None for any other tensor, such as a norm or a depthwise convolution's [channels, 1, width].
    """
    is_matrix = len(shape) == 2 or (len(shape) == 3 and shape[1] > 1)
    return (math.prod(shape[:-1]), shape[-1]) if is_matrix else None


@dataclass(frozen=True)
class Element:
    """One packed number: a sign, then exponent and mantissa bits. Without an exponent, two's complement."""

    exponent: int
    mantissa: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def name(self) -> str:
        return f"e{self.exponent}m{self.mantissa}" if self.exponent else f"int{self.bits}"


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: str  # f32, f16 or bf16: the type of every tensor that is not packed
    cache: str  # likewise, of keys and values
    element: Element | None = None  # None: nothing is packed
    block: int = 0  # the elements of a row that share a scale; 0 without such scales
    scale: str | None = None  # the type of a block's scale, one of SCALE_WIDTHS
    tensor_scale: bool = False  # whether one f32 scales the whole matrix
    keeps: bool = False  # whether each matrix stays in the type or the format that the checkpoint has

    @property
    def bits(self) -> float:
        """Per weight, with its share of the scales."""
        return self.tensor_bytes((1, GROUP)) * 8 / GROUP

    @property
    def cache_width(self) -> int:
        return WIDTHS[self.cache]

    @property
    def storage(self) -> str:
        """Equal for precisions that hold weights alike, such as mxfp4 and f4e2m1."""
        return f"{self.element.name}-{self.scale or 'tensor'}" if self.element else self.dtype

    @property
    def tables(self) -> Precision:
        """The precision of the embedding and the head, which suffer most from a short mantissa."""
        return _NAMED["int8"] if self.block else self

    def for_type(self, dtype: str, shape: Sequence[int]) -> Precision:
        """How it holds a tensor of this shape that the checkpoint has in a plain type, such as BF16."""
        return _NAMED.get(dtype.lower(), self) if self.keeps and len(shape) > 1 else self

    def packs(self, shape: Sequence[int]) -> bool:
        """Norms and biases are never packed."""
        return self.element is not None and as_matrix(shape) is not None

    def row_layout(self, columns: int) -> tuple[int, int]:
        """The bytes of a packed row's codes, and the number of its scales."""
        assert self.element
        padded = -(-columns // GROUP) * GROUP
        return padded * self.element.bits // 8, padded // self.block if self.block else 0

    def tensor_bytes(self, shape: Sequence[int]) -> int:
        if not self.packs(shape):
            return math.prod(shape) * WIDTHS[self.dtype]
        codes, scales = self.row_layout(shape[-1])
        return math.prod(shape[:-1]) * (codes + scales * SCALE_WIDTHS.get(self.scale or "", 0))


E4M3, E5M2, E2M1, INT8, INT4 = Element(4, 3), Element(5, 2), Element(2, 1), Element(0, 7), Element(0, 3)


def _packed(name: str, element: Element, block: int = 0, scale: str | None = None) -> Precision:
    return Precision(name, "f32", "f16", element, block, scale, tensor_scale=scale in (None, "e4m3"))


_NAMED = {
    precision.name: precision
    for precision in (
        *(Precision(name, name, name) for name in WIDTHS),
        Precision("mixed", "bf16", "f32"),
        Precision("stored", "f32", "f16", keeps=True),
        _packed("fp8", E4M3),
        _packed("fp8e5m2", E5M2),
        _packed("mxfp8", E4M3, 32, "e8m0"),
        _packed("mxfp4", E2M1, 32, "e8m0"),
        _packed("nvfp4", E2M1, 16, "e4m3"),
        _packed("int4", INT4, 32, "f16"),
        _packed("int8", INT8, 32, "f16"),
    )
}
_ALIASES = {"q8_0": "int8", "f8": "fp8"}
NAMES = (*_NAMED, *_ALIASES)
F32, STORED = _NAMED["f32"], _NAMED["stored"]


@functools.lru_cache(maxsize=256)
def parse_precision(name: str) -> Precision:
    """The precision that a cluster file or a stored record names. Its `name` is spelled as given."""
    if name in NAMES:
        return replace(_NAMED[_ALIASES.get(name, name)], name=name)
    split = re.fullmatch(r"f([0-9]{1,3})e([0-9]{1,3})m([0-9]{1,3})", name)
    if not split:
        raise _refusal(
            name, "checkpoints gain nothing from more than f32" if name == "f64" else "it is unknown"
        )
    bits, exponent, mantissa = map(int, split.groups())
    element = Element(exponent, mantissa)
    if bits != element.bits:
        raise _refusal(name, f"its sign, exponent and mantissa take {element.bits} bits, not {bits}")
    if bits > 8 or not exponent:
        raise _refusal(name, "it has over 8 bits" if exponent else "it has no exponent bit")
    return _packed(name, element, 32, "e8m0") if bits <= MX_BITS else _packed(name, element)


def _refusal(name: str, why: str) -> Refusal:
    return refuse(
        "unsupported-precision",
        f"Weights cannot be held at precision {name[:40]}: {why}.",
        f"Use one of {', '.join(NAMES)}, or fNeXmY with N = 1+X+Y up to 8 and X of 1 or more.",
        permanent=True,
    )
