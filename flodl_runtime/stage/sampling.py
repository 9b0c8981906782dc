"""Chooses tokens from logits."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..protocol import Sampling

FORBIDDEN = -1e30  # what a mask adds to a logit. It is finite, so that an overflow can be told from it.


def sample(logits: ArrayLike, how: Sampling) -> int | None:
    """Choose the next token. None where a logit is not finite."""
    scores = np.asarray(logits)
    best = int(scores.argmax())  # the first NaN, if there is one
    if not -np.inf < (lowest := scores.min()) <= scores[best] < np.inf:
        return None
    if how.temperature == 0 or how.top_k == 1:
        return best
    top_k = how.top_k if how.top_k < len(scores) else 0
    if lowest < FORBIDDEN / 2 and 0 < np.count_nonzero(allowed := scores > FORBIDDEN / 2) < len(scores) // 2:
        kept = np.flatnonzero(allowed)  # the same choice, without the work for all the others
        return int(kept[_draw(scores[kept], float(scores[best]), min(top_k, len(kept)), how)])
    return _draw(scores, float(scores[best]), top_k, how)


def _draw(scores: NDArray[np.float32], top: float, top_k: int, how: Sampling) -> int:
    tokens = None
    if top_k:
        tokens = np.flatnonzero(scores >= np.partition(scores, -top_k)[-top_k])
        tokens = tokens[np.argsort(-scores[tokens], kind="stable")[:top_k]]
        scores = scores[tokens]
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((scores.astype(np.float64) - top) / how.temperature)
    total = weights.sum()
    if tokens is None and how.top_p < 1:
        # Lighter tokens together weigh less than what top-p drops, so they need no sorting.
        tokens = np.flatnonzero(weights >= min(1, (1 - how.top_p) * total / len(weights)))
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        weights = weights[tokens]
    mass = weights.cumsum()
    last = int(mass.searchsorted(min(how.top_p * total, mass[-1])))  # the token that reaches top_p stays
    if how.min_p:  # the best token weighs 1
        mass = np.where(weights < how.min_p, 0, weights).cumsum()
    place = min(int(mass.searchsorted(how.draw * mass[last], "right")), last)
    return place if tokens is None else int(tokens[place])
