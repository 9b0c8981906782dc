"""The nodes that are connected, and what each has said of itself."""

from __future__ import annotations

from collections.abc import Callable, Collection

from flodl_modules.module_utils.base.findings import refuse

from ..control import clock
from ..protocol import Message, Offer, Vitals
from .admission import Hello
from .assignment import Candidate, Present, span
from .capacity import Capacity
from .config import ControllerConfig
from .history import History
from .member import Member

INCUMBENT_TIMEOUT = 2.0
MAX_MEMBERS = 512


class Membership:
    def __init__(self, capacity: Capacity, history: History, on_loss: Callable[[Member, str], None]) -> None:
        self.members: dict[str, Member] = {}
        self.loading_at = clock.now()  # when a node was last seen to read weights
        self._capacity, self._history, self._on_loss = capacity, history, on_loss

    async def admit(self, hello: Hello, heartbeat: float) -> Member:
        """A node that still answers keeps its place; a dead connection gives way."""
        while (present := self.members.get(hello.addr)) is not None:
            if present.hello.instance != hello.instance and await present.answers(INCUMBENT_TIMEOUT):
                raise refuse(
                    "duplicate-node",
                    f"{hello.addr} is already connected, from {present.hello.host}, and still answers.",
                    "Stop the other process, or give each node its own addr.",
                )
            self.remove(present, "it dialled again")
        if len(self.members) >= MAX_MEMBERS:
            raise refuse("cluster-full", f"{MAX_MEMBERS} nodes are connected already.", "Stop some of them.")
        steady_at = clock.now() + self._history.settling(hello.instance)
        member = self.members[hello.addr] = Member(hello, heartbeat, steady_at)
        self._history.note_admission(hello.addr)
        return member

    def remove(self, member: Member, why: str) -> None:
        member.drop(why)
        if self.members.get(member.addr) is member:
            del self.members[member.addr]
            self._on_loss(member, why)

    def hear(self, member: Member, message: Message) -> None:
        """A pong, an offer, or word that it has loaded."""
        if message["type"] == "loaded":
            member.mark_loaded(message)
            if member.loaded and member.assigned:
                self._history.note("joined", f"{member.addr} has loaded layers {span(member.assigned)}.")
            return
        if message["type"] == "offer":
            member.offer = Offer.from_json(message["offer"])
        before, member.vitals, member.vitals_at = member.vitals, Vitals(**message["vitals"]), clock.now()
        if member.vitals.read != before.read:
            self.loading_at = member.vitals_at

    def current(self, config: ControllerConfig) -> dict[str, Member]:
        """Those started for this plan. A deploy is about to restart or stop the others."""
        return {addr: one for addr, one in self.members.items() if config.expects(addr, one.hello.layers)}

    def candidates(self, config: ControllerConfig, trusted: Collection[str]) -> Present:
        """The steady nodes, and the `trusted` ones however lately they came."""
        return {
            addr: Candidate(
                addr,
                member.hello.host,
                member.assigned or member.offer.holds,
                member.loaded,
                self._capacity.fits(member, self.members.values()),
                planned.covers if (planned := config.planned(addr)) else None,
            )
            for addr, member in self.current(config).items()
            if member.offer and (member.steady or addr in trusted)
        }
