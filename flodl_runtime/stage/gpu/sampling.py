"""`stage.sampling` for many rows at once, where the logits are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...protocol import Sampling


def sample_rows(logits: Tensor, sampling: Sequence[Sampling]) -> list[int | None]:
    """A token for each row. None where a logit is not finite."""
    top, tokens = logits.max(1)  # the first of equals, or a NaN
    vocab = logits.shape[1]
    for ordered in (False, True):
        rows = [
            row
            for row, how in enumerate(sampling)
            if how.temperature and how.top_k != 1 and ordered == (how.top_p < 1 or 0 < how.top_k < vocab)
        ]
        if rows:
            chosen = torch.tensor(rows).to(logits.device, non_blocking=True)
            drawn = _draw(logits[chosen], top[chosen], [sampling[row] for row in rows], ordered)
            tokens.index_copy_(0, chosen, drawn)
    found = torch.where((top - logits.amin(1)).isfinite(), tokens, -1).tolist()
    return [None if token < 0 else token for token in found]


def _draw(logits: Tensor, top: Tensor, sampling: Sequence[Sampling], ordered: bool) -> Tensor:
    vocab = logits.shape[1]
    settings = [
        (how.temperature, how.top_p, min(how.top_k or vocab, vocab) - 1, how.draw, how.min_p)
        for how in sampling
    ]
    given = torch.tensor(settings, dtype=torch.float64).to(logits.device, non_blocking=True)
    temperature, top_p, least, draw, min_p = given.split(1, 1)
    if ordered:
        logits, order = logits.sort(dim=1, descending=True, stable=True)
    mass = logits.double().sub_(top[:, None]).div_(temperature).exp_()
    kept = mass.masked_fill(mass < min_p, 0) if any(how.min_p for how in sampling) else None
    mass.cumsum_(1)
    last = torch.searchsorted(mass, top_p * mass.gather(1, least.long())).minimum(least.long())
    mass = mass if kept is None else kept.cumsum_(1)
    place = torch.searchsorted(mass, draw * mass.gather(1, last), right=True).minimum(last)
    return (order.gather(1, place) if ordered else place)[:, 0]
