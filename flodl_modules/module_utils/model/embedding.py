"""What an embedding model does around its layers, as its files for sentence-transformers say."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class Embedding(NamedTuple):
    poolings: tuple[str, ...]  # their results are joined
    pools_prompt: bool  # whether a prompt's tokens count in those
    normalizes: bool
    lowers_case: bool
    prompts: tuple[tuple[str, str], ...]  # each name, and what goes before the text
    default_prompt: str | None
    max_tokens: int | None
    max_dimensions: int | None

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "poolings": list(self.poolings), "prompts": dict(self.prompts)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Embedding:
        poolings, prompts = tuple(record["poolings"]), tuple(sorted(record["prompts"].items()))
        return cls(**{**record, "poolings": poolings, "prompts": prompts})
