"""The nodes that are connected, and what each has said of itself."""

from __future__ import annotations

from collections.abc import Callable, Collection

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse

from ..control import clock
from ..control.membership import Membership
from ..process import log
from ..protocol import Message, Offer, Vitals
from .admission import StageHello
from .assignment import Candidate, Present, span
from .capacity import Capacity
from .config import ControllerConfig
from .history import History
from .member import StageMember

MAX_MEMBERS = 512


class StageMembership(Membership[StageMember]):
    """The connected nodes."""

    def __init__(
        self, capacity: Capacity, history: History, on_loss: Callable[[StageMember, str], None]
    ) -> None:
        full = Finding("cluster-full", f"{MAX_MEMBERS} nodes are connected already.", "Stop some of them.")
        super().__init__(MAX_MEMBERS, full, on_loss)
        self.loading_at = clock.now()  # when a node was last seen to read weights
        self._capacity, self._history = capacity, history

    async def admit(self, hello: StageHello, heartbeat: float) -> StageMember:
        def duplicate(present: StageMember) -> Refusal:
            cause = f"{hello.addr} is already connected, from {present.hello.host}, and still answers."
            return refuse("duplicate-node", cause, "Stop the other process, or give each node its own addr.")

        await self.claim(hello.addr, hello.instance, duplicate)
        steady_at = clock.now() + self._history.settling(hello.instance)
        member = self.connected[hello.addr] = StageMember(hello, heartbeat, steady_at)
        self.refusals.forget(hello.addr)
        log.info("Admitted %s.", hello.addr)
        return member

    def hear(self, member: StageMember, message: Message) -> None:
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

    def current(self, config: ControllerConfig) -> dict[str, StageMember]:
        """Those started for this plan. A deploy is about to restart or stop the others."""
        return {addr: one for addr, one in self.connected.items() if config.expects(addr, one.hello.layers)}

    def candidates(self, config: ControllerConfig, trusted: Collection[str]) -> Present:
        """The steady nodes, and the `trusted` ones however lately they came."""
        return {
            addr: Candidate(
                addr,
                member.hello.host,
                member.assigned or member.offer.holds,
                member.loaded,
                self._capacity.fits(member, self.connected.values()),
                planned.covers if (planned := config.planned(addr)) else None,
            )
            for addr, member in self.current(config).items()
            if member.offer and (member.steady or addr in trusted)
        }
