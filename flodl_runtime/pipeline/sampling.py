"""Choosing the next token: temperature, then top-k, then top-p."""

from __future__ import annotations

import torch

from ..protocol import Sampling


def sample(logits: torch.Tensor, how: Sampling) -> int:
    if how.temperature == 0 or how.top_k == 1:
        return int(logits.argmax())
    scores, tokens = logits.cpu().double(), None
    if 0 < how.top_k < len(scores):
        scores, tokens = scores.topk(how.top_k)
    elif how.top_p < 1:
        scores, tokens = scores.sort(descending=True, stable=True)
    mass = ((scores - scores.max()) / how.temperature).exp().cumsum(0)
    last = int(torch.searchsorted(mass, how.top_p * mass[-1]))  # the token that reaches top_p stays
    place = min(int(torch.searchsorted(mass, how.draw * mass[last], right=True)), last)
    return place if tokens is None else int(tokens[place])
