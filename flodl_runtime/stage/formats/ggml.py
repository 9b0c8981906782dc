"""The tensors of a GGUF file, with its matrices in the blocks that ggml stores."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flodl_modules.module_utils.model.ggml import BLOCKS, GgmlTensor
from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.precision import parse_precision

from ..stored import StoredTensor
from .decode import TYPES
from .packed import Packed
from .quantized import Quantized, Rows, Weight

# The types that are precisions of ours, which every kernel reads. Their blocks are a scale, then codes.
_AS_PACKED = {
    "Q8_0": ("int8", torch.float16),
    "Q4_0": ("int4", torch.float16),
    "MXFP4": ("mxfp4", torch.uint8),
}


@dataclass(frozen=True, eq=False)
class Ggml(Quantized):
    kind: str  # ggml's name for the type, such as Q4_K
    shape: tuple[int, int]
    blocks: Tensor  # uint8 [rows, bytes per row]

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    def part(self, rows: range) -> Ggml:
        blocks = self.blocks[rows.start : rows.stop : rows.step]
        return replace(self, shape=(len(rows), self.shape[1]), blocks=blocks)

    def widen(self, rows: Rows = slice(None)) -> Tensor:
        import gguf

        blocks, kind = self.blocks[rows].contiguous(), gguf.GGMLQuantizationType[self.kind]
        if not len(blocks):
            return torch.empty(0, self.shape[1], device=self.device)
        if not blocks.is_cpu:  # gguf computes in numpy; transformers has most types in torch
            from transformers.integrations.gguf import dequant

            if kind in dequant.GGML_BLOCK:
                return dequant.dequantize(blocks, kind).view(-1, self.shape[1])
        return torch.from_numpy(gguf.dequantize(blocks.numpy(force=True), kind)).to(self.device)


def read_ggml(tensor: GgmlTensor, stored: StoredTensor, device: torch.device) -> Weight:
    """The tensor with the values that transformers' model has. No code or scale changes."""
    size, rows, columns = BLOCKS[tensor.kind][1], tensor.shape[0], tensor.shape[-1]
    if tensor.kind in _AS_PACKED:
        name, scale_type = _AS_PACKED[tensor.kind]
        scales, codes = _fields(tensor, stored, device, [scale_type.itemsize, size - scale_type.itemsize])
        if tensor.kind == "Q4_0":  # from each code plus 8 to two's complement
            codes.bitwise_xor_(0x88)
        return Packed(parse_precision(name), (rows, columns), codes, scales.view(scale_type))
    (blocks,) = _fields(tensor, stored, device, [size])
    if tensor.bits:
        return Ggml(tensor.kind, (rows, columns), blocks)
    plain = blocks.view(TYPES[tensor.kind]).view(tensor.shape)
    return plain.float() - 1 if tensor.is_raised else plain


def _fields(tensor: GgmlTensor, stored: StoredTensor, device: torch.device, sizes: list[int]) -> list[Tensor]:
    """For each field of a block, whose bytes `sizes` counts: [rows, that field of all blocks in the row]."""
    rows = tensor.shape[0]
    width, places = math.prod(stored.shape) // rows, torch.arange(rows, device=device)
    if tensor.paired:
        places = places.view(-1, 2, tensor.paired // 2).mT.flatten()
    blocks = width // sum(sizes)
    fields = [torch.empty(rows, blocks, size, dtype=torch.uint8, device=device) for size in sizes]
    top = 0
    for run in stored.blocks(LOAD_BLOCK // 4, width):
        some = torch.frombuffer(run, dtype=torch.uint8).view(-1, blocks, sum(sizes)).to(device)
        for field, part in zip(fields, some.split(sizes, 2), strict=True):
            field.index_copy_(0, places[top : top + len(some)], part)
        top += len(some)
    return [field.view(rows, -1) for field in fields]
