"""Finds the devices and links that are slower than their like, and tells them from noise."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

ROUNDS = 6  # by chance alone, the best of six is below the worst of six others once in 924 times

Hosts = tuple[str, ...]


@dataclass(frozen=True)
class Subject:
    """One speed that is measured."""

    hosts: Hosts  # those that work to measure it
    metric: str
    kind: Hashable  # only subjects of one metric and kind are compared
    margin: float  # the share by which it may fall short
    device: int = 0


@dataclass(frozen=True)
class Straggler:
    subject: Subject
    speed: float  # its best
    peer: Subject
    usual: float  # the peer's median


Speeds = Mapping[Subject, float]


def find_stragglers(first: Speeds, measure: Callable[[Hosts], Speeds]) -> list[Straggler]:
    """A suspect and a typical peer are measured again in turn, with nothing else at work.

    The suspect is cleared as soon as its best is within the margin of the peer's worst.
    """
    peers = _suspects(first)
    best = {subject: first[subject] for subject in peers}
    seen: dict[Subject, list[float]] = defaultdict(list)
    for number in range(ROUNDS):
        turns = list(dict.fromkeys(one.hosts for pair in peers.items() for one in pair))
        again = {one: speed for hosts in turns[:: (-1) ** number] for one, speed in measure(hosts).items()}
        for subject, speed in again.items():
            seen[subject].append(speed)
        best = {subject: max([first[subject], *seen[subject]]) for subject in peers}
        peers = {
            subject: peer
            for subject, peer in peers.items()
            if {subject, peer} <= again.keys() and best[subject] < (1 - subject.margin) * min(seen[peer])
        }
    return [Straggler(one, best[one], peer, statistics.median(seen[peer])) for one, peer in peers.items()]


def _suspects(speeds: Speeds) -> dict[Subject, Subject]:
    """Each subject that falls short of the median of its like, with the one that has that median."""
    groups = defaultdict(list)
    for subject in sorted(speeds, key=speeds.__getitem__):
        groups[subject.metric, subject.kind].append(subject)
    suspects = {}
    for group in groups.values():
        middle = min((len(group) + 1) // 2, len(group) - 1)  # the upper median of the rest, for any below it
        for subject in group[:middle]:
            if speeds[subject] < (1 - subject.margin) * speeds[group[middle]]:
                suspects[subject] = group[middle]
    return suspects
