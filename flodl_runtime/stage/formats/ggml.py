"""A matrix of a GGUF file, in the blocks that ggml stores."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .quantized import Quantized, Rows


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
