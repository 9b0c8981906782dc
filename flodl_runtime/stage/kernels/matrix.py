"""Matrices in the order that the kernels read: panels of 32 rows, block after block of 32 columns.

Within a block the rows take turns, a few bytes each, and the block's scales follow in the same way.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import mmap
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.precision import E2M1, Element

from ..formats.codec import values
from ..formats.packed import Packed
from ..formats.quantized import Weight
from . import library

PANEL = BLOCK = 32
_MOST_STRAYS = 1 / 256  # past this share, they take longer than a quarter of the bytes would


class Kind(enum.IntEnum):
    F32, F16, BF16, BF16_INTERLEAVED, BF16_PAIRS, BF16_SLIM = range(6)
    FP8_PAIRS, FP8, PLANES, INT8, INT4, MXFP4, NVFP4 = range(6, 13)
    GROUPS, Q4_1, Q5_1, Q2_K, Q4_K, Q5_K, Q5_0, Q3_K, Q6_K, IQ4_NL, IQ4_XS = range(13, 24)


PLAIN = {torch.float32: Kind.F32, torch.float16: Kind.F16, torch.bfloat16: Kind.BF16}
_TURN_BYTES = {Kind.F16: 2, Kind.BF16: 2, Kind.FP8_PAIRS: 2, Kind.FP8: 2}  # of one row's codes; otherwise 4
_SLIMMED = {"avx512-bf16": Kind.BF16_PAIRS, "avx2": Kind.BF16}  # what each variant can shrink
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# AVX-512 widens bytes by quarters of a vector. In this order, the rows come out of that in their own.
_QUARTERED = [16 * half + 4 * quarter + row for quarter in range(4) for half in range(2) for row in range(4)]


def padded(count: int) -> int:
    return -(-count // BLOCK) * BLOCK


def kind_of(weight: Tensor | Packed, pairs: bool) -> Kind:
    """`pairs`: whether the CPU multiplies bf16, and the inputs may be rounded to it."""
    if isinstance(weight, Tensor):
        return Kind.BF16_PAIRS if pairs and weight.dtype == torch.bfloat16 else PLAIN[weight.dtype]
    element = weight.format.element
    assert element
    if not element.exponent:
        return Kind.INT8 if element.bits == 8 else Kind.INT4
    if element == E2M1:
        return Kind.NVFP4 if weight.format.block == 16 else Kind.MXFP4
    if element.bits == 8 and element.exponent <= 5:
        return Kind.FP8_PAIRS if pairs else Kind.FP8
    return Kind.PLANES


def panel_bytes(weight: Weight) -> int:
    """What the matrix takes as panels."""
    rows, columns = weight.shape
    row = padded(columns) * weight.itemsize if isinstance(weight, Tensor) else weight.nbytes // rows
    return padded(rows) * row


def arena(size: int) -> Tensor:
    """Memory in huge pages, where the system has them: weights stream faster from those."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise MemoryError from None
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Panels:
    """A weight copied into panels. The original's pages are freed on the way, so it then reads as zeros."""

    def __init__(self, weight: Tensor | Packed, bias: Tensor | None, pairs: bool, memory: Tensor) -> None:
        rows, columns = weight.shape
        self._kind, self._blocks = kind_of(weight, pairs), padded(columns) // BLOCK
        self._memory = memory.view(padded(rows) // PANEL, self._blocks, -1)
        self._bias = None if bias is None else functional.pad(bias.float(), (0, padded(rows) - rows))
        self.struct = library.Matrix(memory.data_ptr(), None if self._bias is None else self._bias.data_ptr())
        self.struct.rows, self.struct.columns, self.struct.kind = rows, columns, self._kind
        self.struct.block_bytes, self.struct.scale = self._memory.shape[2], 1

        turn = _TURN_BYTES.get(self._kind, 4)
        if isinstance(weight, Tensor):
            self._like: Tensor | Packed = weight[:0].clone()
            sources, self._places = [weight], [self._place(0, BLOCK * weight.itemsize, turn)]
        else:
            scales = weight.scales
            self._like = replace(
                weight, codes=weight.codes[:0].clone(), scales=None if scales is None else scales[:0].clone()
            )
            size = weight.codes.shape[1] // self._blocks
            sources, self._places = [weight.codes], [self._place(0, size, turn)]
            if scales is not None:
                sources.append(scales)
                self._places.append(self._place(size, self.struct.block_bytes // PANEL, scales.itemsize))
            self._describe(weight)
        for index, (source, place) in enumerate(zip(sources, self._places, strict=True)):
            move(source, [place], quartered=self._kind == Kind.FP8_PAIRS and index == 0)
        if self._kind == Kind.INT4:  # the kernels read each code plus 8
            self._places[0].view(torch.uint8).bitwise_xor_(0x88)

    @property
    def nbytes(self) -> int:
        """How much of its memory is in use, all of which a product reads."""
        return len(self._memory) * self._blocks * int(self.struct.block_bytes)

    def slim(self, kernels: library.Library) -> None:
        """Shrink bf16 as slim.h describes, unless it has many strays."""
        code = kernels.code
        struct, table = self.struct, torch.empty(16, dtype=torch.uint8)
        if self._kind == _SLIMMED.get(kernels.name):
            code.slim_table.restype = ctypes.c_long
            strays = code.slim_table(ctypes.byref(struct), ctypes.c_void_p(table.data_ptr()))
            if strays <= struct.rows * struct.columns * _MOST_STRAYS:
                firsts = torch.empty(len(self._memory) + 1, dtype=torch.int32)
                self._slim = table, torch.empty(strays, dtype=torch.int64), firsts
                struct.table, struct.strays, struct.first_strays = (one.data_ptr() for one in self._slim)
                code.slim(ctypes.byref(struct))
                self._kind, self._code = Kind.BF16_SLIM, code

    def rows(self, numbers: list[int]) -> Tensor:
        """Some rows in f32, for an embedding that is also the head."""
        if self._kind == Kind.BF16_SLIM:
            found = torch.empty(len(numbers), self.struct.columns, dtype=torch.bfloat16)
            for number, row in zip(numbers, found, strict=True):
                self._code.slim_row(ctypes.byref(self.struct), number, ctypes.c_void_p(row.data_ptr()))
            return found.float()
        panels, lanes = [number // PANEL for number in numbers], [number % PANEL for number in numbers]
        turns = [_QUARTERED.index(lane) for lane in lanes] if self._kind == Kind.FP8_PAIRS else lanes
        codes: Tensor = self._places[0][panels, :, :, turns].flatten(1).contiguous()
        like = self._like
        if isinstance(like, Tensor):
            return codes.view(like.dtype)[:, : like.shape[1]].float()
        if self._kind == Kind.INT4:
            codes.view(torch.uint8).bitwise_xor_(0x88)
        scales = None
        if like.scales is not None:
            scales = self._places[1][panels, :, :, lanes].flatten(1).view(like.scales.dtype)
        return replace(like, codes=codes.view(torch.uint8), scales=scales).widen()

    def _place(self, start: int, stop: int, turn: int) -> Tensor:
        """Bytes start:stop of each row's share of a block, as [panel, block, turn, row]."""
        words = self._memory[..., start * PANEL : stop * PANEL].view(WORDS[turn])
        return torch.unflatten(words, 2, (-1, PANEL))

    def _describe(self, weight: Packed) -> None:
        struct, element = self.struct, weight.format.element
        assert element
        struct.bits, struct.mantissa = element.bits, element.mantissa
        struct.scaled, struct.scale = weight.scales is not None, weight.tensor_scale
        if self._kind == Kind.FP8_PAIRS:
            struct.table = _bf16_table(element).data_ptr()
        elif self._kind == Kind.FP8:
            struct.scale *= 2 ** (16 - 2 ** (element.exponent - 1))  # read with f16's exponent bias
        elif self._kind == Kind.MXFP4:
            struct.scale /= 2  # the values are doubled
        elif self._kind == Kind.NVFP4:
            struct.scale *= 128  # they are doubled, and their E4M3 scales are read with f16's bias


@functools.cache
def _bf16_table(element: Element) -> Tensor:
    return torch.tensor(values(element)[:128]).bfloat16().view(torch.uint8).view(128, 2).T.contiguous()


def move(source: Tensor, places: Sequence[Tensor], quartered: bool = False) -> None:
    """Copy rows whose blocks each hold a field for every place, which is [panel, block, turn, row]."""
    panels, blocks, _, _ = places[0].shape
    sizes = [place.shape[2] * place.itemsize for place in places]
    row_bytes = blocks * sum(sizes)
    step = max(1, LOAD_BLOCK // 8 // (PANEL * row_bytes))
    for panel in range(0, panels, step):
        rows = source[panel * PANEL : (panel + step) * PANEL].view(torch.uint8)
        padding = (0, row_bytes - rows.shape[1], 0, -len(rows) % PANEL)
        whole = (functional.pad(rows, padding) if any(padding) else rows).reshape(-1, sum(sizes))
        for field, place in zip(whole.split(sizes, 1), places, strict=True):
            words = (
                field.flatten().view(place.dtype).view(-1, PANEL, blocks, place.shape[2]).permute(0, 2, 3, 1)
            )
            target = place[panel : panel + step]
            if quartered:  # by views: copies would litter the heap with tens of megabytes
                words, target = words.unflatten(3, (2, 4, 4)).transpose(3, 4), target.unflatten(3, (4, 2, 4))
            target.copy_(words)
        if rows.is_contiguous():  # or its pages hold other rows too
            release(rows)


def release(memory: Tensor) -> None:
    """Give its whole pages back to the system."""
    address, size = memory.data_ptr(), memory.nbytes
    start, stop = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
