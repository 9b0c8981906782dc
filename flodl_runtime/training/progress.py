"""Tells from one sample of a host's ranks to the next whether any of them has made progress.

CPU time alone does not tell: a rank spins while it waits in NCCL. Nor does output: a thread may print for
ever. So a rank that waits in a collective is held to stricter signs than one that does not. In doubt it is
progress, as a false alarm may cost a job.
"""

from __future__ import annotations

from pathlib import PurePath

from flodl_modules.module_utils.base.files import digest

from .hangs import HostLook, RankLook, RankState
from .messages import MAX_DEVICES
from .processes import HostSample, RankSample, Stack, Usage

# In each second. They lie above what watchdogs, heartbeats and monitors take.
CPU, READ, WRITTEN, WAKES = 0.05, 256 << 10, 16 << 10, 50
PLACES = 5  # a loop that polls a collective is seen at fewer
LONGEST_GAP = 30.0  # between samples; what happened in a longer one is not known


def is_busy(before: Usage, now: Usage, seconds: float) -> bool:
    rates = (CPU, READ, WRITTEN)
    return any(new - old >= rate * seconds for old, new, rate in zip(before, now, rates, strict=True))


def has_progressed(before: RankSample, now: RankSample, seconds: float, places: int, flushed: int) -> bool:
    """`places` counts its stacks since its last collective, and `flushed` is what the machine wrote back."""
    answered = before.stack is not None and now.stack is not None
    if now.writes != before.writes or now.written - before.written >= WRITTEN * seconds:
        return True
    if answered and now.counts != before.counts:
        return True
    moved = answered and now.stack != before.stack
    if before.waits and now.waits:
        return moved and places >= PLACES  # it works on, beside a collective that is not awaited yet
    return (
        moved
        or is_busy(before.usage, now.usage, seconds)
        or (answered and _transferred(before, now) >= WRITTEN * seconds)
        or (now.wakes - before.wakes >= WAKES * seconds and not now.asleep)  # as in short waits
        or (now.on_disk and flushed >= WRITTEN * seconds)  # as in a long fsync
    )


def _transferred(before: RankSample, now: RankSample) -> int:
    return sum(sum(counts) - sum(before.traffic.get(name, ())) for name, counts in now.traffic.items())


class Progress:
    """For how long a host has been without progress, and each of its ranks stopped."""

    def __init__(self) -> None:
        self._last: tuple[float, HostSample] | None = None
        self._quiet = 0.0
        self._places: dict[int, set[Stack | None]] = {}
        self._stopped: dict[int, float] = {}
        self._working: set[int] = set()
        self._answered: dict[
            int, RankSample
        ] = {}  # each one's last sample with a stack, unless it has moved on

    def update(self, now: float, sample: HostSample) -> None:
        then, earlier = self._last or (now - 2 * LONGEST_GAP, sample)
        seconds, self._last = now - then, (now, sample)
        known = {rank.pid: rank for rank in earlier.ranks} if seconds <= LONGEST_GAP else {}
        places, stopped, self._working = {}, {}, set()
        for rank in sample.ranks:
            before = known.get(rank.pid)
            seen = self._places[rank.pid] if before and before.counts == rank.counts else set()
            places[rank.pid] = seen | {rank.stack} if len(seen) < PLACES else seen
            flushed = sample.flushed - earlier.flushed
            if not before or has_progressed(before, rank, seconds, len(places[rank.pid]), flushed):
                self._working.add(rank.pid)
            elif rank.stopped:
                stopped[rank.pid] = self._stopped.get(rank.pid, -seconds) + seconds
        kept = {pid: one for pid, one in self._answered.items() if pid in places.keys() - self._working}
        self._answered = kept | {rank.pid: rank for rank in sample.ranks if rank.stack is not None}
        self._places, self._stopped = places, stopped
        others = seconds > LONGEST_GAP or is_busy(earlier.others, sample.others, seconds)
        self._quiet = 0.0 if self._working or others else self._quiet + seconds

    def look(self, sample: HostSample) -> HostLook:
        return HostLook(self._quiet, sample.serves, [self._look(one) for one in sample.ranks[:MAX_DEVICES]])

    def _look(self, rank: RankSample) -> RankLook:
        if rank.stack is None and not rank.stopped:  # a busy machine may delay one answer
            rank = self._answered.get(rank.pid, rank)
        state: RankState = "working" if rank.pid in self._working or not self._last else "idle"
        state = "stopped" if rank.stopped else "waiting" if rank.waits else state
        # Hosts have the same files in different folders.
        place = digest([(PurePath(file).name, line) for file, line, _ in rank.stack or ()])
        collectives = max(rank.counts[0][0], 0) if rank.counts else None
        return RankLook(rank.rank, state, self._stopped.get(rank.pid, 0.0), rank.declared, collectives, place)
