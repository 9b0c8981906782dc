"""How the tensors of a GGUF file lie in a unit's file, which is a safetensors file.

One that transformers could use as it is has transformers' name. Any other is a U8 tensor with a row of bytes
for each row, and the end of its name says what it is, as in `q_proj.weight.ggml-Q4_K-paired64`.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from .precision import GROUP

GGUF = "gguf"  # the quant_method in the config that the control node makes for such a file
# The weights and the bytes in a block of each type that the gguf package can dequantise.
BLOCKS = {
    **{"F16": (1, 2), "BF16": (1, 2), "F32": (1, 4), "F64": (1, 8)},
    **{"Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34)},
    **{"Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210)},
    **{"IQ1_S": (256, 50), "IQ1_M": (256, 56), "IQ2_XXS": (256, 66), "IQ2_XS": (256, 74), "IQ2_S": (256, 82)},
    **{"IQ3_XXS": (256, 98), "IQ3_S": (256, 110), "IQ4_NL": (32, 18), "IQ4_XS": (256, 136)},
    **{"TQ1_0": (256, 54), "TQ2_0": (256, 66), "MXFP4": (32, 17), "NVFP4": (64, 36)},
}
_NAME = re.compile(rf"(.+)\.ggml-({'|'.join(BLOCKS)})(?:-paired([1-9][0-9]*))?(-raised)?")


@dataclass(frozen=True)
class GgmlTensor:
    name: str  # transformers'
    kind: str
    shape: tuple[int, ...]
    paired: int = 0  # the size of a head, if the rows that rotate together are neighbours and not half apart
    is_raised: bool = False  # whether 1 was added to each number, as llama.cpp does to Gemma's norms

    @property
    def bits(self) -> int:
        """Of a code; 0 for a plain type."""
        span, size = BLOCKS[self.kind]
        return 8 * size // span if span > 1 else 0

    @property
    def stored(self) -> tuple[str, str, tuple[int, ...]]:
        """Its name, type and shape in a unit's file."""
        if not (self.bits or self.paired or self.is_raised):
            return self.name, self.kind, self.shape
        span, size = BLOCKS[self.kind]
        ending = f"-paired{self.paired}" * bool(self.paired) + "-raised" * self.is_raised
        return (
            f"{self.name}.ggml-{self.kind}{ending}",
            "U8",
            (*self.shape[:-1], self.shape[-1] // span * size),
        )

    @property
    def parts(self) -> tuple[str, ...]:
        return self.stored[:1]

    @property
    def nbytes(self) -> int:
        """What its blocks take in memory. The kernels round rows up to whole groups."""
        return -(-math.prod(self.shape[:-1]) // GROUP) * GROUP * self.stored[2][-1] if self.bits else 0


def find_ggml(name: str, shape: tuple[int, ...]) -> GgmlTensor | None:
    """The tensor that is stored with this name and shape, if it is one of these."""
    found = _NAME.fullmatch(name)
    if not found or not shape:
        return None
    span, size = BLOCKS[found[2]]
    whole = (*shape[:-1], shape[-1] // size * span)
    return GgmlTensor(found[1], found[2], whole, int(found[3] or 0), bool(found[4]))
