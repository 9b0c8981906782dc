"""Reads a quantised checkpoint's matrix into `Packed` or `Blocks`. Codes move, and no value changes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model.encodings import POWERS_OF_TWO, Encoding
from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.precision import E4M3, GROUP

from ..stored import StoredTensor
from .blocks import Blocks
from .codec import Codes, join_codes
from .packed import Packed, look_up, value_table

TYPES = {
    **dict.fromkeys(("U8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), torch.uint8),
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_RUN = LOAD_BLOCK // 16  # stored bytes at once. Unpacking them takes several times as many.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of 8 outputs, among the nibbles of their word


def fill(target: Tensor, stored: StoredTensor) -> Iterator[int]:
    """Copy a stored tensor into one of any type. Yields the bytes that each step has written."""
    kind, flat, at = TYPES[stored.dtype], target.view(math.prod(stored.shape)), 0
    for block in stored.blocks(LOAD_BLOCK // 2, kind.itemsize):
        numbers = torch.frombuffer(block, dtype=kind)
        yield flat[at : at + len(numbers)].copy_(numbers).nbytes
        at += len(numbers)


def read(stored: StoredTensor, device: torch.device | None = None) -> Tensor:
    """A whole tensor. Small floats come as their bytes."""
    target = torch.empty(stored.shape, dtype=TYPES[stored.dtype], device=device)
    for _ in fill(target, stored):
        pass
    return target


def decode(encoding: Encoding, stored: Mapping[str, StoredTensor], device: torch.device) -> Packed | Blocks:
    """The matrix as `Packed`, which all kernels read, if that holds its values, else as `Blocks`."""
    codes, scales = _codes(encoding, stored[encoding.codes], device), read(stored[encoding.scales], device)
    scales = scales.T.contiguous() if encoding.layout in ("gptq", "awq") else scales.view(encoding.grid)
    zeros, groups = _zeros(encoding, stored, device), _groups(encoding, stored, device)
    divisor = float(read(stored[encoding.divisor])) if encoding.divisor else 1.0
    if not 0 < divisor < math.inf:
        cause = f"The checkpoint's tensor {encoding.divisor} is {divisor}, which can divide no scale."
        raise refuse("weights-not-finite", cause, "Use an undamaged checkpoint.", permanent=True)
    matrix = Blocks(encoding.element, encoding.matrix, encoding.block, codes, scales, zeros, groups)
    if zeros is None and groups is None and (packed := _as_packed(matrix, encoding, divisor)):
        return packed
    scales = _scale_values(scales, encoding)
    return replace(matrix, scales=scales.float() / divisor if encoding.divisor else scales)


def _as_packed(matrix: Blocks, encoding: Encoding, divisor: float) -> Packed | None:
    held, scales = encoding.precision, matrix.scales
    if held is None:
        return None
    if not held.block:
        return Packed(held, matrix.shape, matrix.codes, None, float(_scale_values(scales, encoding)))
    if held.scale == "f16":
        if not torch.equal(scales.half().to(scales.dtype), scales):  # a bf16 outside f16's range
            return None
        scales = scales.half()
    if matrix.block != (1, held.block) or matrix.shape[1] % GROUP:
        down = torch.arange(matrix.shape[0], device=scales.device) // matrix.block[0]
        starts = torch.arange(held.row_layout(matrix.shape[1])[1], device=scales.device) * held.block
        scales = scales[:, (starts // matrix.block[1]).clamp_(max=scales.shape[1] - 1)][down]
    return Packed(held, matrix.shape, matrix.codes, scales.contiguous(), 1 / divisor)


def _scale_values(scales: Tensor, encoding: Encoding) -> Tensor:
    if scales.is_floating_point():
        return scales
    return look_up(value_table(None if encoding.scale_type in POWERS_OF_TWO else E4M3, scales.device), scales)


def _codes(encoding: Encoding, stored: StoredTensor, device: torch.device) -> Tensor:
    """The codes in planes, as `codec` describes them."""
    (rows, columns), bits = encoding.matrix, encoding.element.bits
    codes = torch.empty(rows, -(-columns // GROUP) * 4 * bits, dtype=torch.uint8, device=device)
    half, top, left = 0 if encoding.layout == "rows" else 1 << bits - 1, 0, 0
    for run in _runs(encoding, stored):
        numbers = run ^ half if half else run
        if padding := -numbers.shape[1] % GROUP:
            numbers = np.pad(numbers, ((0, 0), (0, padding)))
        planes = torch.from_numpy(join_codes(np.ascontiguousarray(numbers), bits))
        codes[top : top + len(planes), left : left + planes.shape[1]] = planes
        if encoding.layout in ("gptq", "awq"):
            left += planes.shape[1]
        else:
            top += len(planes)
    return codes


def _runs(encoding: Encoding, stored: StoredTensor) -> Iterator[Codes]:
    """A byte for each code, in runs of whole rows, or of whole groups of columns if it is transposed."""
    (rows, columns), bits = encoding.matrix, encoding.element.bits
    if encoding.layout == "gptq":
        for block in stored.blocks(_RUN, 4 * rows * bits):
            words = np.frombuffer(block, "<u4").reshape(-1, rows)
            yield _unpacked(np.ascontiguousarray(words.T).view(np.uint8), bits)
    elif encoding.layout == "awq":
        for block in stored.blocks(_RUN, 4 * stored.shape[1] * GROUP):
            yield _awq_unpacked(np.frombuffer(block, np.uint8).reshape(-1, 4 * stored.shape[1]), rows)
    else:
        size = math.prod(stored.shape) * TYPES[stored.dtype].itemsize // rows
        for block in stored.blocks(_RUN, size):
            yield _unpacked(np.frombuffer(block, np.uint8).reshape(-1, size), bits)[:, :columns]


def _unpacked(data: NDArray[np.uint8], bits: int) -> Codes:
    """Each row's numbers, which follow each other from the lowest bit of its first byte."""
    if bits == 8:
        return data
    if 8 % bits == 0:
        parts = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(parts, -1).reshape(len(data), -1)
    stream = np.unpackbits(data, -1, data.shape[1] * 8 // bits * bits, "little")
    return np.packbits(stream.reshape(len(data), -1, bits), -1, "little")[..., 0]


def _awq_unpacked(data: NDArray[np.uint8], outputs: int) -> Codes:
    """From [inputs, words] to [outputs, inputs]."""
    return _unpacked(data, 4).reshape(len(data), -1, 8)[..., _AWQ_PLACES].reshape(len(data), -1).T[:outputs]


def _zeros(encoding: Encoding, stored: Mapping[str, StoredTensor], device: torch.device) -> Tensor | None:
    """Each block's zero point, in two's complement like the codes. None if all are 0."""
    if not encoding.zeros:
        return None
    words, (down, _), bits = read(stored[encoding.zeros]), encoding.grid, encoding.element.bits
    if words.dtype == torch.int32:
        data = (words.T if encoding.layout == "raised" else words).flatten().view(torch.uint8).numpy()
        data = data.reshape(encoding.grid[1], -1)
        raised = _awq_unpacked(data, down) if encoding.layout == "awq" else _unpacked(data, bits).T[:down]
        zeros = raised.astype(np.int16, order="C") + encoding.scheme.zero_bias & (1 << bits) - 1
        words = torch.from_numpy(zeros - (1 << bits - 1)).to(torch.int8)
    return words.view(encoding.grid).to(device) if words.any() else None


def _groups(encoding: Encoding, stored: Mapping[str, StoredTensor], device: torch.device) -> Tensor | None:
    """Each column's group, or None where they are in order, which compressed-tensors writes as -1."""
    if not encoding.groups:
        return None
    groups = read(stored[encoding.groups])
    if (groups == -1).all() or (groups == torch.arange(len(groups)) // encoding.block[1]).all():
        return None
    if groups.min() < 0 or groups.max() >= encoding.grid[1]:
        cause = f"The checkpoint's tensor {encoding.groups} names a group beyond its {encoding.grid[1]}."
        raise refuse("damaged-checkpoint", cause, "Download it again.", permanent=True)
    return groups.to(device)
