"""Decides how many drafted tokens a step verifies, from their odds and from measured step times.

On any device, a step with drafts has at most GPU_ROWS rows.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

from flodl_modules.module_utils.model.memory import GPU_ROWS

_FEW_ROWS = 8  # the first rows after one may cost more than later ones, and trying them costs little
_LEAST_ODDS = 0.1
LEAST_GAIN = 1.05
_SHORTEST_LIFE, _LONGEST_LIFE = 8, 512  # in steps


class Timing:
    """The median of the last three readings, which one slow step does not move."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.life = _SHORTEST_LIFE
        self.expires = 0
        self._readings: collections.deque[float] = collections.deque(maxlen=3)

    def note(self, seconds: float, *, afresh: bool = False) -> None:
        if afresh and self._readings:
            self._readings.clear()
            self._readings.append(self.seconds)
        self._readings.append(max(seconds, 1e-6))
        self.seconds = sorted(self._readings)[(len(self._readings) - 1) // 2]


class CostModel:
    """The recent times of one pipeline's decoding steps, by their number of rows.

    A size's timing expires, and lasts twice as long each time it is renewed. A size with none is guessed
    on the low side, so one that did not pay is tried again now and then.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._costs: dict[int, Timing] = collections.defaultdict(Timing)  # by rows
        self._round_trip = Timing()

    def note_step(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if rows > GPU_ROWS:
            return
        cost = self._costs[rows]
        cost.note(seconds, afresh=cost.expires < self._steps)
        cost.life = min(2 * cost.life, _LONGEST_LIFE)
        cost.expires = self._steps + cost.life

    def note_round_trip(self, seconds: float) -> None:
        """Time that `note_step` leaves out, as plain steps hide it by running ahead. Drafts cannot."""
        self._round_trip.note(seconds)

    def choose(
        self, odds: Sequence[Iterator[float]], decoding: int, max_rows: int
    ) -> collections.Counter[int]:
        """How many tokens to draft for each request of a step, by its index, for the most tokens a second.

        `decoding` counts the requests of other steps too, which a longer step holds up.
        """
        rows, max_rows = len(odds), min(max_rows, GPU_ROWS)
        likeliest = [(-chance, at) for at, one in enumerate(odds) if (chance := next(one, 0)) >= _LEAST_ODDS]
        costs = self._curve(max_rows) if likeliest else []
        if len(costs) <= rows + 1:
            return collections.Counter()
        heapq.heapify(likeliest)
        trip, tokens, order, count = self._round_trip.seconds, float(decoding), [], 0
        best = LEAST_GAIN * tokens / self._plain(costs[rows])
        for cost in costs[rows + 1 :]:
            if not likeliest:
                break
            negated, at = heapq.heappop(likeliest)
            tokens -= negated
            order.append(at)
            if tokens / (cost + trip) > best:
                best, count = tokens / (cost + trip), len(order)
            if (chance := next(odds[at], 0)) >= _LEAST_ODDS:
                heapq.heappush(likeliest, (-chance, at))
        return collections.Counter(order[:count])

    def best(self, odds: Iterator[float], max_rows: int, guessing: float = 0.0) -> tuple[float, int]:
        """A lone request's seconds for each token with the best draft at these odds, and that draft's length.

        `guessing` is the time that it takes to draft one token.
        """
        costs = self._curve(min(max_rows, GPU_ROWS))
        if len(costs) < 2:
            return math.inf, 0
        plain, tokens = self._plain(costs[1]), 1.0
        best = plain / LEAST_GAIN, 0
        for count, (cost, chance) in enumerate(zip(costs[2:], odds, strict=False), 1):
            if chance < _LEAST_ODDS:
                break
            tokens += chance
            best = min(best, ((cost + self._round_trip.seconds + count * guessing) / tokens, count))
        return best if best[1] else (plain, 0)

    def _plain(self, cost: float) -> float:
        """The time between steps without drafts, two of which can be under way."""
        return max(cost, (cost + self._round_trip.seconds) / 2)

    def _curve(self, most: int) -> list[float]:
        """Seconds by rows, from 0 to just over twice the largest that is measured."""
        known = sorted((rows, one.seconds) for rows, one in self._costs.items() if one.expires > self._steps)
        if not known:
            return []
        for at in reversed(range(len(known) - 1)):  # fewer rows cost no more
            known[at] = known[at][0], min(known[at][1], known[at + 1][1])
        (low, least), (high, dearest) = known[0], known[-1]
        slope = (dearest - least) / max(1, high - low) / (2 if high < _FEW_ROWS else 1)
        points, curve = [(0, 0.0), *known, (2 * high + 2, dearest + (high + 2) * slope)], [0.0]
        for (start, first), (stop, last) in itertools.pairwise(points):
            curve += [first + (last - first) * (at + 1) / (stop - start) for at in range(stop - start)]
        return curve[: most + 1]
