"""Judges from every host's look at its ranks whether a cohort hangs, and which ranks differ from the rest."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from flodl_modules.module_utils.base.diffs import some

from ..protocol import Message, printable

RankState = Literal["working", "waiting", "idle", "stopped"]
_STATES = {
    "working": "working",
    "waiting": "waiting in a collective",
    "idle": "idle, in no collective",
    "stopped": "stopped by a signal",
}


class RankLook(NamedTuple):
    rank: int
    state: RankState
    stopped_for: float
    declared: bool  # a launcher for training has started it
    collectives: int | None  # how many it has entered, in its first process group
    place: str  # digests its main thread's stack


class HostLook(NamedTuple):
    quiet: float  # seconds since its last progress
    serves: bool
    ranks: list[RankLook]

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> HostLook:
        quiet, serves, ranks = data
        parsed = [RankLook(*one) for one in ranks]
        kinds: tuple[Any, ...] = (int, str, (int, float), bool, (int, type(None)), str)
        if not all(one.state in _STATES and all(map(isinstance, one, kinds)) for one in parsed):
            raise ValueError("not a look")
        return cls(float(quiet), bool(serves), parsed)


@dataclass(frozen=True)
class Hang:
    seconds: float
    suspects: tuple[tuple[str, int], ...]  # host and rank
    why: str

    @property
    def cause(self) -> str:
        return f"No progress for {self.seconds:.0f} s: {self.why}."


_Placed = tuple[str, RankLook]


def judge(looks: Mapping[str, HostLook], timeout: float) -> Hang | None:
    """`looks` has every host whose ranks still run."""
    ranks = [(host, rank) for host, look in looks.items() for rank in look.ranks]
    if stopped := [(host, rank) for host, rank in ranks if rank.stopped_for >= timeout]:
        return _hang(max(rank.stopped_for for _, rank in stopped), stopped, "stopped by a signal")
    quiet = min((look.quiet for look in looks.values()), default=0.0)
    if not ranks or quiet < timeout or any(look.serves for look in looks.values()):
        return None
    states = {rank.state for _, rank in ranks}
    if not ("waiting" in states or all(rank.declared for _, rank in ranks)):
        return None  # another launcher's workers, which may be waiting for work
    if "stopped" in states:
        return _hang(quiet, [one for one in ranks if one[1].state == "stopped"], "stopped by a signal")
    if odd := _minority(ranks, lambda rank: rank.state == "waiting"):
        waits = odd[0][1].state == "waiting"
        what = "in a collective that the others have not entered"
        return _hang(quiet, odd, what if waits else "in no collective, while the others wait in one")
    if odd := _minority(ranks, lambda rank: rank.collectives or 0):
        usual = next(rank.collectives or 0 for host, rank in ranks if (host, rank) not in odd)
        return _hang(quiet, odd, f"at collective {odd[0][1].collectives or 0}, and the others at {usual}")
    if odd := _minority(ranks, lambda rank: rank.place):
        if 2 * len(odd) >= len(ranks):
            return _hang(quiet, ranks, "at different places")
        return _hang(quiet, odd, "at another place than the others")
    if len(ranks) == 1:
        return _hang(quiet, ranks, _STATES[ranks[0][1].state])
    return Hang(quiet, (), f"all ranks are at the same place, {_STATES[ranks[0][1].state]}")


def _minority(ranks: Sequence[_Placed], key: Callable[[RankLook], Any]) -> list[_Placed]:
    """Those outside the largest group with one value. Of groups of one size, the highest value is usual."""
    sizes = collections.Counter(key(rank) for _, rank in ranks)
    usual = max(sizes, key=lambda value: (sizes[value], value))
    return [one for one in ranks if key(one[1]) != usual]


def _hang(seconds: float, ranks: Sequence[_Placed], what: str) -> Hang:
    suspects = tuple((host, rank.rank) for host, rank in ranks)
    return Hang(seconds, suspects, f"{_named(suspects)} {'is' if len(ranks) == 1 else 'are'} {what}")


def _named(ranks: Iterable[tuple[str, int]]) -> str:
    return some([f"rank {rank} on {host}" for host, rank in ranks])


def format_stacks(ranks: Sequence[Message], first: Sequence[tuple[str, int]] = ()) -> str:
    """As Python prints a traceback, once for all ranks whose threads are at the same places."""
    groups: dict[str, list[Message]] = collections.defaultdict(list)
    for rank in sorted(ranks, key=lambda one: ((one["host"], one["rank"]) not in first, one["rank"])):
        places = [[(PurePath(file).name, line) for file, line, _ in one["frames"]] for one in rank["threads"]]
        groups[repr([rank["state"], rank["collectives"], rank["note"], places[:1], sorted(places)])].append(
            rank
        )
    lines = []
    for group in groups.values():
        one = group[0]
        who = ", ".join(f"rank {rank['rank']} on {rank['host']}" for rank in group)
        entered = "" if one["collectives"] is None else f"; {one['collectives']} collective(s) entered"
        lines += [f"{who}: {_STATES[one['state']]}{entered}", *([f"  {one['note']}"] if one["note"] else [])]
        for thread in one["threads"]:
            lines.append(f"  {thread['name']}, most recent call last:")
            lines += ['    File "{}", line {}, in {}'.format(*frame) for frame in reversed(thread["frames"])]
    return "\n".join(printable(line, 1 << 20) for line in lines)
