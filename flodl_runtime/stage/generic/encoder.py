"""What sets an embedding model apart: it has no head and no cache, and reads each input in one pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flodl_modules.module_utils.model.embedding import Embedding

from .checkpoint import AS_TABLE
from .skeleton import END, Model


def is_encoder(model: Model) -> bool:
    return hasattr(model, END)


def states_of(model: Model, tokens: Tensor) -> Tensor:
    """Its last hidden states. It is given no positions, as some types do not count them from 0."""
    inputs = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]}
    states: Tensor = getattr(model, END)(model(**inputs).last_hidden_state)
    return states


def max_tokens(model: Model, embedding: Embedding, positions: int) -> int:
    """The most tokens in an input. Where a table of positions has a row for padding, they follow it."""
    for table in model.modules():
        is_other = isinstance(table, nn.Embedding) and table is not model.get_input_embeddings()
        if is_other and table.num_embeddings == positions and table.padding_idx is not None:
            return int(min(embedding.max_tokens or positions, positions - table.padding_idx - 1))
    return min(embedding.max_tokens or positions, positions)


def without_small_tables(model: Model, uses: Mapping[str, str]) -> dict[str, str]:
    """Tables of positions and the like stay in f32. Some are read for each pair of positions."""
    words = [f"{name}.weight" for name, one in model.named_modules() if one is model.get_input_embeddings()]
    return {name: use for name, use in uses.items() if use != AS_TABLE or name in words}


def repeat_grouped_keys() -> None:
    """In f32 on a GPU, torch's attention with grouped keys would hold a score for each pair of positions."""
    from transformers.integrations import sdpa_attention

    def never(*_: Any) -> bool:
        return False

    sdpa_attention.use_gqa_in_sdpa = never  # type: ignore[assignment]
