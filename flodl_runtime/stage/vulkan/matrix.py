"""A matrix in a Vulkan device's memory, in the one of ggml's types that holds the same values."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flodl_modules.module_utils.model.memory import LOAD_BLOCK

from ..formats.ggml import Ggml
from ..formats.packed import Packed
from ..formats.quantized import Quantized, Rows, Weight, row_numbers
from . import ggml
from .ggml import Device, Graph, Memory, Node

# By `Precision.storage`: ggml's type, and the bits that differ in a byte of codes. Q4_0 counts from -8.
_PACKED = {"int8-f16": (8, 0), "int4-f16": (2, 0x88), "e2m1-e8m0": (39, 0)}
PIECE_BYTES = 1 << 27  # Vulkan promises no larger range of a buffer
_ALIGNED_ROWS = 256  # so many rows of any type start at an offset that every device can bind


class DeviceMatrix(Quantized):
    """A matrix on the device, in pieces, as a shader may address no more than `PIECE_BYTES`."""

    def __init__(self, device: Device, weight: Weight) -> None:
        self.shape = rows, _ = weight.shape[0], weight.shape[1]
        self.kind, self.columns, encoded = _encoding(weight)
        self._device, self._rows = device, range(rows)
        self._row_bytes: int = device.ggml.row_size(self.kind, self.columns)
        self._piece = max(1, PIECE_BYTES // self._row_bytes // _ALIGNED_ROWS) * _ALIGNED_ROWS
        sizes = [(self.columns, min(self._piece, rows - at)) for at in range(0, rows, self._piece)]
        self._memory = Memory(device, self.kind, sizes)
        step = max(1, LOAD_BLOCK // 4 // self._row_bytes)
        for node, first, (_, count) in zip(
            self._memory.nodes, self._rows[:: self._piece], sizes, strict=True
        ):
            for at in range(0, count, step):
                data = encoded(slice(first + at, first + min(count, at + step)))
                ggml.write(node, data, at * self._row_bytes)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")  # where its inputs and results are

    @property
    def nbytes(self) -> int:
        return len(self._rows) * self._row_bytes

    def part(self, rows: range) -> DeviceMatrix:
        part = copy.copy(self)
        part._rows, part.shape = self._rows[rows.start : rows.stop : rows.step], (len(rows), self.shape[1])
        return part

    def stored(self, rows: Rows = slice(None)) -> Tensor:
        """The bytes of some rows, read back from the device."""
        numbers = row_numbers(rows, self.shape[0], self.device)
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < self.shape[0]:
            raise IndexError("a row is outside the matrix")
        numbers = self._rows.start + numbers * self._rows.step
        data = torch.empty(len(numbers), self._row_bytes, dtype=torch.uint8)
        starts = (numbers.diff(prepend=numbers[:1]) != 1) | (numbers % self._piece == 0)  # of adjacent rows
        edges = [*starts.nonzero().flatten().tolist(), len(numbers)]
        for start, stop in itertools.pairwise(edges):
            piece, row = divmod(int(numbers[start]), self._piece)
            ggml.read(self._memory.nodes[piece], data[start:stop], row * self._row_bytes)
        return data

    def widen(self, rows: Rows = slice(None)) -> Tensor:
        return ggml.to_float(self.kind, self.stored(rows), self.columns)[:, : self.shape[1]]

    def product(self, graph: Graph, x: Node) -> Node:
        """x times the transposed matrix. Of a part, the result covers all rows from `_first` to its last."""
        x, results = padded(graph, x, self.columns), []
        for index in range(self._first // self._piece, self._rows[-1] // self._piece + 1):
            start = max(0, self._first - index * self._piece)
            count = min(self._piece, self._rows[-1] + 1 - index * self._piece) - start
            node, size = self._memory.nodes[index], self._row_bytes
            if count != ggml.sizes_of(node)[1]:
                node = graph.view_2d(node, self.columns, count, size, start * size)
            results.append(graph.mul_mat(node, x))
            self._device.ggml.mul_mat_set_prec(results[-1], ggml.SUMS_IN_F32)
        return functools.reduce(lambda left, right: graph.concat(left, right, 0), results)

    @property
    def _first(self) -> int:
        return self._rows.start // _ALIGNED_ROWS * _ALIGNED_ROWS

    @property
    def steps(self) -> int:
        """The most steps that `product` adds to a graph."""
        return 4 * len(self._memory.nodes) + 1

    def multiply(self, x: Tensor) -> Tensor:
        """The product alone, for [rows, columns] in f32."""
        graph = Graph(self._device, self.steps + 4)
        graph.finish(self.product(graph, graph.input(x)), self._device.scratch)
        return graph.run(x)[:, self._rows.start - self._first :: self._rows.step]


class Stack:
    """A copy of one matrix of each expert, as the one tensor from which ggml picks by the router's choice."""

    def __init__(self, device: Device, matrices: Sequence[DeviceMatrix]) -> None:
        first = matrices[0]
        if any(one.kind != first.kind for one in matrices):
            raise ggml.unfit("a layer's experts are stored in different formats")
        self._columns = first.columns
        self._memory = Memory(device, first.kind, [(first.columns, first.shape[0], len(matrices))])
        for index, one in enumerate(matrices):
            ggml.write(self._memory.nodes[0], one.stored(), index * first.nbytes)

    def product(self, graph: Graph, x: Node, chosen: Node) -> Node:
        return graph.mul_mat_id(self._memory.nodes[0], padded(graph, x, self._columns), chosen)


def padded(graph: Graph, x: Node, columns: int) -> Node:
    """A packed row ends in zeros that fill its last block, and so must x."""
    missing = columns - ggml.sizes_of(x)[0]
    return graph.pad(x, missing, 0, 0, 0) if missing else x


def _encoding(weight: Weight) -> tuple[int, int, Callable[[slice], Tensor]]:
    """ggml's type for a matrix, its columns with any padding, and what gives some rows in that type."""
    if isinstance(weight, Tensor):
        return ggml.TYPES[weight.dtype], weight.shape[1], weight.__getitem__
    if isinstance(weight, Ggml):
        import gguf

        return gguf.GGMLQuantizationType[weight.kind].value, weight.shape[1], weight.blocks.__getitem__
    if not (isinstance(weight, Packed) and weight.format.storage in _PACKED and weight.scales is not None):
        raise ggml.unfit("ggml has no type for the format of these weights")
    (kind, flipped), scales = _PACKED[weight.format.storage], weight.scales
    codes = weight.codes.unflatten(1, (scales.shape[1], -1))

    def blocks(rows: slice) -> Tensor:
        return torch.cat((scales[rows, :, None].view(torch.uint8), codes[rows] ^ flipped), -1)

    return kind, scales.shape[1] * weight.format.block, blocks
