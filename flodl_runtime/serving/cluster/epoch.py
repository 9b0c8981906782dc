"""One formation of the pipeline, from linking its stages to the first thing that goes wrong."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flodl_modules.module_utils.base.findings import Finding
from flodl_modules.module_utils.base.proof import new_nonce

from ...control import clock
from ...protocol import LINK_TIMEOUT, Guesses, Message, Score, Step
from .assignment import Chain
from .member import StageMember

_GRACE = 0.25  # a dead node's neighbours notice first; its own connection says more
_SLOWEST_LINK = 100_000  # bytes a second: anything slower counts as cut

# A step's tokens, the last stage's seconds, the draft model's guesses, the logprobs and the vectors.
Done = Callable[[Sequence[int | None], float, Guesses | None, Sequence[Score], bytes], None]


@dataclass
class _StepInFlight:
    done: Done
    positions: int
    left_at: list[float]  # when each stage so far had finished it


class Epoch:
    """Links the stages of a chain, sends them steps, and records the fault that ends this."""

    def __init__(
        self,
        number: int,
        chain: Chain,
        members: Sequence[StageMember],
        hidden: int,
        on_change: Callable[[], None],
    ) -> None:
        self.number, self.chain = number, chain
        self.members = list(members)
        self.fault: Finding | None = None
        self.suspects: list[str] = []  # the nodes that the fault may lie with, likeliest first
        self._hidden = hidden
        self._on_change = on_change
        self._formed: set[StageMember] = set()
        self._linked_ends = [0] * (len(members) - 1)  # link n joins stages n and n + 1
        self._flights: dict[int, _StepInFlight] = {}
        self._scores: list[Score] = []  # of the step that the last stage is at
        self._vectors = b""  # of the same step
        self._finished = [(0, 0.0)] * len(members)  # each stage's last step, and when
        self.moved_at = clock.now()

    @property
    def serving(self) -> bool:
        return self.fault is None and len(self._formed) == len(self.members)

    def form(self) -> None:
        keys = [f"{self.number}-{new_nonce()}" for _ in self._linked_ends]
        for index, member in enumerate(self.members):
            upstream = _end(self.members[index - 1], keys[index - 1]) if index else None
            downstream = _end(self.members[index + 1], keys[index]) if index < len(keys) else None
            member.send(
                "form", epoch=self.number, stages=len(self.members), upstream=upstream, downstream=downstream
            )

    def check(self, stall_timeout: float) -> None:
        """End the epoch if it has stopped moving."""
        idle = clock.now() - self.moved_at
        if not self.serving:
            if idle > LINK_TIMEOUT + 2:
                link = next((index for index, ends in enumerate(self._linked_ends) if ends < 2), None)
                if link is None:
                    self._stalled(min(self.members, key=self._formed.__contains__), LINK_TIMEOUT)
                else:
                    self._link_down(link, "timed out")
        elif self._flights and idle > stall_timeout:
            steps = [step for step, _ in self._finished]
            self._stalled(self.members[steps.index(min(steps))], stall_timeout)
        else:
            self._check_links()

    def _check_links(self) -> None:
        """End the epoch if a link carries nothing, which its ends' pings would not show."""
        for link, receiver in enumerate(self.members[1:]):
            awaited, since = self._finished[link + 1]
            flight = self._flights.get(awaited + 1)
            if flight and len(flight.left_at) > link and receiver.vitals.awaits == [self.number, awaited + 1]:
                limit = receiver.heartbeat + flight.positions * self._hidden * 4 / _SLOWEST_LINK
                if receiver.vitals_at - max(since, flight.left_at[link]) > limit:
                    self._link_down(link, f"nothing passed for {limit:.0f} s")

    def end(self, fault: Finding, suspects: Sequence[str] = ()) -> None:
        if self.fault:
            return
        self.fault, self.suspects, self.moved_at = fault, list(suspects), clock.now()
        for member in self.members:
            member.send("halt")
        self._flights.clear()
        self._on_change()

    def submit(self, step: Step, done: Done) -> None:
        """Start a step on every stage. Ids count from 1. `done` is called unless the epoch ends first."""
        if not self._flights:
            self.moved_at = clock.now()
        first, last = self.members[0], self.members[-1]
        for member in self.members:
            member.send("step", step=step.to_json(first=member is first, last=member is last))
        self._flights[step.id] = _StepInFlight(done, len(step.tokens or ()), [])

    def send_masks(self, masks: list[Any]) -> None:
        """Those of the next step that has masked runs, as `MaskTable` packs them."""
        if not self.fault:
            self.members[-1].send("masks", masks=masks)

    def expects(self, member: StageMember, message: Message) -> bool:
        return not self.fault and message.get("epoch") == self.number and member in self.members

    def hear(self, member: StageMember, message: Message) -> None:
        kind, index = message["type"], self.members.index(member)
        if kind == "done":
            self._finish(index, message)
        elif kind == "scores":
            self._scores += message["scores"]
        elif kind == "vectors":
            self._vectors += base64.b64decode(message["data"])
        elif kind == "formed":
            self._formed.add(member)
            self._on_change()
        elif kind in ("linked", "unlinked"):
            link = index - (message["side"] == "upstream")
            if kind == "linked":
                self._linked_ends[link] += 1
            else:
                asyncio.get_running_loop().call_later(_GRACE, self._link_down, link, message["why"])

    def _finish(self, index: int, message: Message) -> None:
        now, seconds, hop = clock.now(), float(message["seconds"]), None
        flight = self._flights.get(message["id"])  # the last stage's report may overtake another's
        if flight and len(flight.left_at) == index:
            if index and flight.left_at[-1] > self._finished[index][1]:  # it was idle, so waited on the hop
                hop = max(0.0, now - seconds - flight.left_at[-1])
            flight.left_at.append(now)
        self._finished[index], self.moved_at = (message["id"], now), now
        self.members[index].times.note(seconds, hop)
        if index == len(self.members) - 1:
            guesses = Guesses(**message["guesses"]) if "guesses" in message else None
            scores, self._scores = self._scores, []
            vectors, self._vectors = self._vectors, b""
            self._flights.pop(message["id"]).done(message["tokens"], seconds, guesses, scores, vectors)

    def _link_down(self, link: int, why: str) -> None:
        sender, receiver = self.members[link].hello, self.members[link + 1].hello
        code, what = ("link-broken", "broke") if self.serving else ("link-failed", "cannot form")
        fault = Finding(
            code,
            f"The link from {sender.addr} to {receiver.addr} {what}: {why}.",
            f"Allow TCP from {sender.ip} to {receiver.ip}, port {receiver.port}. It is tried again.",
        )
        self.end(fault, [receiver.addr, sender.addr])

    def _stalled(self, member: StageMember, seconds: float) -> None:
        fault = Finding(
            "pipeline-stalled",
            f"Nothing has moved for {seconds:g} s: the pipeline waits on {member.addr} or the link into it.",
            f"Read `fdl-deploy logs {member.hello.host}`. If it is only slow, raise deploy.stall_timeout.",
        )
        self.end(fault, [member.addr])


def _end(neighbour: StageMember, key: str) -> Message:
    hello = neighbour.hello
    return {"key": key, "addr": hello.addr, "ip": hello.ip, "port": hello.port}
