"""Finds, from headers alone, the tensors that together make up each quantised matrix of a checkpoint."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Mapping, Protocol

from .precision import E2M1, E4M3, E5M2, GROUP, INT4, INT8, Element, Precision, parse_precision
from .quantization import Quantization, Scheme

_SMALL_FLOATS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
POWERS_OF_TWO = ("U8", "F8_E8M0")  # scales that are stored as exponents
_SCALE_TYPES = ("F32", "F16", "BF16", "F8_E4M3", *POWERS_OF_TWO)


class TensorInfo(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class Malformed(Exception):
    """A matrix's tensors are missing, or do not fit each other."""


@dataclass(frozen=True)
class Encoding:
    """A quantised matrix in a checkpoint. Experts that are stored as one tensor count as one tall matrix.

    `layout` says how the codes lie:

        rows    along each row, from the lowest bits up; whole numbers are in two's complement
        raised  the same, with half their range added to whole numbers, and the zeros packed down each column
        gptq    raised, and transposed: each word holds consecutive inputs of one output
        awq     raised, and transposed: each word holds 8 outputs of one input, the even ones first
    """

    layout: str
    element: Element
    shape: tuple[int, ...]  # [outputs, inputs], after any number of experts
    block: tuple[int, int]
    scale_type: str
    scheme: Scheme
    codes: str  # from here on, the names of its tensors
    scales: str
    zeros: str | None = None
    groups: str | None = None
    divisor: str | None = None  # of all scales
    is_transposed: bool = False  # whether the model has each expert as [inputs, outputs]

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.codes, self.scales, self.zeros, self.groups, self.divisor)))

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    @property
    def grid(self) -> tuple[int, int]:
        """The number of blocks down and across."""
        return -(-self.matrix[0] // self.block[0]), -(-self.matrix[1] // self.block[1])

    @property
    def precision(self) -> Precision | None:
        """The one of our precisions that can hold it without loss, which every kernel then reads."""
        if not self.scheme.is_symmetric or self.scheme.has_act_order:
            return None
        fits = self.block[1] % GROUP == 0 or self.grid[1] == 1
        if self.divisor:
            is_nvfp4 = (self.element, self.block, self.scale_type) == (E2M1, (1, 16), "F8_E4M3")
            name = "nvfp4" if is_nvfp4 else None
        elif fits and self.scale_type in POWERS_OF_TWO:
            name = {E2M1: "mxfp4", E4M3: "mxfp8"}.get(self.element)
        elif self.element.exponent:
            name = {E4M3: "fp8", E5M2: "fp8e5m2"}.get(self.element) if self.grid == (1, 1) else None
        else:
            name = {INT4: "int4", INT8: "int8"}.get(self.element) if fits else None
            name = name if self.scale_type in ("F16", "BF16") else None
        return parse_precision(name) if name else None

    @property
    def nbytes(self) -> int:
        """What it takes in memory. The kernels round rows and columns up to whole groups."""
        rows, columns = (-(-count // GROUP) * GROUP for count in self.matrix)
        if self.precision:
            return self.precision.tensor_bytes((rows, columns))
        each = (2 if self.scale_type in ("F16", "BF16") else 4) + (not self.scheme.is_symmetric)
        scales = -(-rows // self.block[0]) * self.grid[1] * each
        return rows * columns * self.element.bits // 8 + scales + self.scheme.has_act_order * 4 * columns


def find_encoding(
    name: str, stored: Mapping[str, TensorInfo], quantization: Quantization
) -> tuple[str, Encoding] | None:
    """If this tensor holds a quantised matrix's codes: the name that the model has for it, and its parts."""
    module, _, last = name.rpartition(".")
    method, dtype = quantization.method, stored[name].dtype
    if last == "qweight" and method in ("awq", "gptq"):
        return f"{module}.weight", _transposed(module, stored, method, quantization.schemes[0])
    if last.endswith("_blocks") and method == "mxfp4":
        return name[: -len("_blocks")], _mxfp4(name, stored, quantization.schemes[0])
    if last == "weight_packed" and method == "compressed-tensors":
        return f"{module}.weight", _compressed(name, stored, quantization.scheme_of(module))
    if "scale" in last or "zero_point" in last or (dtype not in _SMALL_FLOATS and dtype != "I8"):
        return None
    if method == "compressed-tensors":
        return name, _compressed(name, stored, quantization.scheme_of(module))
    return (name, _fp8(name, stored, quantization.schemes[0])) if "fp8" in method else None


def _fp8(name: str, stored: Mapping[str, TensorInfo], scheme: Scheme) -> Encoding:
    """An I8 tensor holds pairs of E2M1, as in DeepSeek-V4's experts."""
    names = f"{name}_scale_inv", f"{name}_scale", f"{name.rpartition('.')[0]}.scale"
    scales, shape = next(filter(stored.__contains__, names), names[0]), _shape(stored, name, 2, 3)
    element = _SMALL_FLOATS.get(stored[name].dtype, E2M1)
    return _along_rows(
        "rows", element, (*shape[:-1], shape[-1] * 8 // element.bits), name, scales, stored, scheme
    )


def _mxfp4(name: str, stored: Mapping[str, TensorInfo], scheme: Scheme) -> Encoding:
    experts, rows, blocks, size = _shape(stored, name, 4)
    scales = name[: -len("blocks")] + "scales"
    require(stored, name, ("U8",), (experts, rows, blocks, 16))
    require(stored, scales, POWERS_OF_TWO, (experts, rows, blocks))
    found = _along_rows("rows", E2M1, (experts, rows, 2 * blocks * size), name, scales, stored, scheme)
    return replace(found, is_transposed=True)


def _compressed(name: str, stored: Mapping[str, TensorInfo], scheme: Scheme) -> Encoding:
    weight, dtype = name[: -len("_packed")] if name.endswith("_packed") else name, stored[name].dtype
    scales, shape = f"{weight}_scale", _shape(stored, name, 2, 3)
    layout, element, columns = "rows", _SMALL_FLOATS.get(dtype, INT8), shape[-1]
    if name != weight and dtype == "U8" and scheme.bits == 4:
        element, columns = E2M1, 2 * columns
    elif name != weight:
        layout, element, columns = "raised", Element(0, scheme.bits - 1), columns * 32 // scheme.bits
        if scheme.block:
            columns = min(columns, _shape(stored, scales, len(shape))[-1] * scheme.block[1])
        require(stored, name, ("I32",), (*shape[:-1], _words(columns, scheme.bits)))
    found = _along_rows(layout, element, (*shape[:-1], columns), name, scales, stored, scheme)
    if not scheme.is_symmetric:
        zeros, (down, across) = f"{weight}_zero_point", found.grid
        if zeros in stored and stored[zeros].dtype == "I32" and layout == "raised" and len(shape) == 2:
            require(stored, zeros, ("I32",), (_words(down, scheme.bits), across))
        else:
            require(stored, zeros, ("I8",), stored[scales].shape)
        found = replace(found, zeros=zeros)
    if scheme.has_act_order:
        found = replace(found, groups=require(stored, f"{weight}_g_idx", ("I32",), (columns,)))
    if scheme.has_global_scale:
        found = replace(found, divisor=require(stored, f"{weight}_global_scale", ("F32",), (1,), ()))
    return found


def _along_rows(
    layout: str,
    element: Element,
    shape: tuple[int, ...],
    codes: str,
    scales: str,
    stored: Mapping[str, TensorInfo],
    scheme: Scheme,
) -> Encoding:
    """A matrix whose scales lie as [blocks down, blocks across], for each expert."""
    grid, experts = _shape(stored, scales, 0, 1, 2, 3), shape[:-2]
    require(stored, scales, _SCALE_TYPES, grid)
    if grid[: len(experts)] != experts or len(grid) > len(shape):
        raise Malformed(f"{scales} is {list(grid)}, which does not fit {codes}")
    down, across = (*grid[len(experts) :], 1, 1)[:2]
    block = _block(shape[-2:], (down, across), scheme, scales)
    if experts and shape[-2] % block[0]:
        raise Malformed(f"the experts in {codes} do not have whole blocks of {block[0]} rows")
    return Encoding(layout, element, shape, block, stored[scales].dtype, scheme, codes, scales)


def _transposed(module: str, stored: Mapping[str, TensorInfo], method: str, scheme: Scheme) -> Encoding:
    """AWQ and GPTQ. A GPTQ checkpoint may give some modules other bits or groups than its config's."""
    codes, scales, zeros, groups = (f"{module}.{last}" for last in ("qweight", "scales", "qzeros", "g_idx"))
    across, rows = _shape(stored, scales, 2)
    height, bits = _shape(stored, codes, 2)[0], scheme.bits
    if method == "gptq" and _shape(stored, zeros, 2)[1] != _words(rows, bits):
        bits = next((one for one in (2, 3, 4, 8) if _words(rows, one) == stored[zeros].shape[1]), bits)
    columns = height * 32 // bits if method == "gptq" else height
    require(stored, codes, ("I32",), (height, rows if method == "gptq" else _words(rows, bits)))
    require(stored, zeros, ("I32",), (across, _words(rows, bits)))
    require(stored, scales, ("F16", "BF16", "F32"), (across, rows))
    block = _block((rows, columns), (rows, across), scheme, scales)
    found = Encoding(
        method,
        Element(0, bits - 1),
        (rows, columns),
        block,
        stored[scales].dtype,
        scheme,
        codes,
        scales,
        zeros,
    )
    if scheme.has_act_order or groups in stored:
        return replace(found, groups=require(stored, groups, ("I32",), (columns,)))
    return found


def _block(shape: tuple[int, ...], grid: tuple[int, int], scheme: Scheme, scales: str) -> tuple[int, int]:
    """The config's block if that gives this many scales, as a last block may be short. Else an even share."""
    if scheme.block and all(
        -(-size // step) == count for size, step, count in zip(shape, scheme.block, grid)
    ):
        return scheme.block
    if any(size % count for size, count in zip(shape, grid)):
        raise Malformed(f"{scales} has {list(grid)} scales, which do not fit a matrix of {list(shape)}")
    return shape[0] // grid[0], shape[1] // grid[1]


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _shape(stored: Mapping[str, TensorInfo], name: str, *dimensions: int) -> tuple[int, ...]:
    if name not in stored:
        raise Malformed(f"{name} is missing")
    shape = stored[name].shape
    if len(shape) not in dimensions or min(shape, default=1) < 1:
        raise Malformed(f"{name} is {list(shape)}")
    return shape


def require(
    stored: Mapping[str, TensorInfo], name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]
) -> str:
    if name not in stored:
        raise Malformed(f"{name} is missing")
    dtype, shape = stored[name].dtype, stored[name].shape
    if dtype not in dtypes or shape not in shapes:
        raise Malformed(f"{name} is {dtype} {list(shape)}, not {' or '.join(dtypes)} {list(shapes[0])}")
    return name
