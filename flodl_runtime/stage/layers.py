"""`Stage`, which a model family builds and the engine runs, and the rotary frequencies that stages share."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flodl_modules.module_utils.model.architecture import LlamaArchitecture
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, PREFILL_CHUNK, blocks_for, sampled_rows
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.rope import Rope

from ..protocol import Sampling
from .formats.quantized import Weight
from .sampling import sample

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# Groups of options, from which a backend states what its fused layers compute. A new option joins none of
# these: each backend that learns it names it, and the others then decline a model that uses it.
LLAMA_OPTIONS = frozenset(
    {
        *("family", "layers", "hidden", "intermediate", "heads", "kv_heads", "head_dim", "vocab"),
        *("max_positions", "tied", "norm_eps", "qkv_bias", "output_bias", "mlp_bias", "qk_norm", "windows"),
        *("rope.kind", "rope.theta", "rope.factor", "rope.trained", "rope.slow", "rope.fast"),
        *("rope.truncate", "rope.amplitude"),
    }
)
MULTIPLIERS = frozenset(
    {"embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"}
)
EXPERTS = frozenset({"experts.count", "experts.per_token", "experts.normalized", "experts.layout"})

BlockTable = NDArray[np.int32]


class Span(NamedTuple):
    """Consecutive positions of one request. Its blocks hold the earlier ones, and will hold these."""

    blocks: BlockTable
    position: int
    length: int

    def places(self) -> Tensor:
        """For each position up to its last: its block times the block's size, plus its place in that."""
        starts = torch.from_numpy(self.blocks).long()[:, None] * CACHE_BLOCK
        return (starts + torch.arange(CACHE_BLOCK)).flatten()[: self.position + self.length]


def check_spans(x: Tensor, spans: Sequence[Span], cache: Tensor, depth: int) -> None:
    """Raise IndexError for a place outside the cache, as the kernels check no bounds."""
    blocks = np.concatenate([span.blocks for span in spans])
    if (
        len(cache) != depth
        or len(x) != sum(span.length for span in spans)
        or any(not 0 <= at < at + length <= len(table) * CACHE_BLOCK for table, at, length in spans)
        or blocks.view(np.uint32).max() >= cache.shape[1]
    ):
        raise IndexError("a step's positions are outside the cache")


class StageWeights(NamedTuple):
    """The loaded tensors of a range of layers, and what they are of."""

    arch: LlamaArchitecture
    layers: tuple[int, int]
    precision: Precision
    tensors: dict[str, Weight]


class Stage(abc.ABC):
    """Some layers on one device, with the embedding and the head if they are the model's first or last."""

    kernel: str  # who multiplies, for `status`
    state_type = torch.float32  # of the hidden states that it gives
    chunk = PREFILL_CHUNK  # the most positions in a step

    def __init__(self, weights: StageWeights, device: torch.device) -> None:
        self.arch, self.device = weights.arch, device
        self.on_gpu = device.type != "cpu"  # whether its cache is
        self.depth = weights.layers[1] - weights.layers[0]
        self.cache_type = DTYPES[weights.precision.cache]

    @abc.abstractmethod
    def new_cache(self, positions: int, depth: int | None = None) -> Tensor:
        """Keys and values as [layer, block, ...], for `depth` layers or all. RAM is committed as used."""

    def prepare(self, cache: Tensor) -> None:  # noqa: B027 - most have nothing to do
        """Do now what the first steps of all layers with this cache would otherwise wait for."""

    @abc.abstractmethod
    def embed(self, tokens: list[int]) -> Tensor: ...

    @abc.abstractmethod
    def run(self, x: Tensor, cache: Tensor, spans: Sequence[Span], only: int | None = None) -> Tensor:
        """Pass x, the spans' positions in order, through all layers or one. The cache is for as many."""

    @abc.abstractmethod
    def logits(self, x: Tensor) -> Tensor: ...

    @property
    def logit_rows(self) -> int:
        """How many rows of logits it has room for at once."""
        return sampled_rows(self.arch)

    def pick(self, logits: Tensor, sampling: Sequence[Sampling]) -> list[int | None]:
        """A token for each row. None where a logit is not finite."""
        return list(map(sample, logits.numpy(force=True), sampling))

    def sample(self, x: Tensor, sampling: Sequence[Sampling]) -> list[int | None]:
        """The token that follows each of the last layer's hidden states. None where a logit is not finite."""
        tokens: list[int | None] = []
        for rows in x.split(self.logit_rows) if sampling[1:] else [x]:
            tokens += self.pick(self.logits(rows), sampling[len(tokens) : len(tokens) + len(rows)])
        return tokens

    def forward(self, x: Tensor, cache: Tensor, position: int, only: int | None = None) -> Tensor:
        """`run` for one request that has the cache to itself."""
        blocks = np.arange(blocks_for(position + len(x)), dtype=np.int32)
        return self.run(x, cache, [Span(blocks, position, len(x))], only)


def times(x: Tensor, multiplier: float) -> Tensor:
    """x times a multiplier, with no work for the usual 1."""
    return x if multiplier == 1 else x * multiplier


def frequencies(rope: Rope, head_dim: int) -> torch.Tensor:
    """Radians per position for each pair of a head's channels."""
    plain: torch.Tensor = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.kind == "llama3":
        turns = plain * rope.trained / (2 * math.pi)
        kept = ((turns - rope.slow) / (rope.fast - rope.slow)).clamp(0, 1)
    elif rope.kind == "yarn":
        kept = 1 - _yarn_ramp(rope, head_dim)
    else:
        return plain / rope.factor
    return plain * kept + plain / rope.factor * (1 - kept)


def _yarn_ramp(rope: Rope, head_dim: int) -> torch.Tensor:
    def pair_with(turns: float) -> float:
        return head_dim / 2 * math.log(rope.trained / (2 * math.pi * turns), rope.theta)

    low, high = pair_with(rope.fast), pair_with(rope.slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return ((torch.arange(head_dim // 2, dtype=torch.float32) - low) / (high - low or 0.001)).clamp(0, 1)
