"""A pipeline's connected nodes: their admission, their messages, and recent events."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Collection
from typing import Any

from flodl_modules.module_utils.base.findings import OUT_OF_MEMORY, Finding, Refusal, refuse

from ...control import clock
from ...control.membership import Membership
from ...process import log
from ...protocol import Message, Offer, Vitals, printable
from .assignment import Candidate, Chain, Present, span
from .capacity import Capacity
from .config import PipelineConfig
from .member import StageHello, StageMember

MAX_MEMBERS = 512
EVENTS_KEPT = 50
FLAP_MEMORY = 120.0  # seconds for which a lost connection counts against a node
# A spare that has just connected waits this long before it may take a place, by how often its process has
# lost the connection of late. The shortest lets the others of a general outage return first.
SETTLING = (1.5, 1.5, 1.5, 5.0, 10.0, 20.0, 40.0, 60.0)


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
        """Take a `pong`, an `offer`, a `loaded`, or the `fault` of a node that has run out of memory."""
        if message["type"] == "fault":
            cause = f"Node {member.addr} on {member.hello.host} failed. {printable(message['cause'], 400)}"
            member.fault = Finding(OUT_OF_MEMORY, cause, printable(message["fix"], 400))
            return
        if message["type"] == "loaded":
            member.mark_loaded(message)
            if member.loaded and member.assigned:
                self._history.note("joined", f"{member.addr} has loaded layers {span(member.assigned)}.")
            return
        if message["type"] == "offer":
            member.offer = Offer.from_json(message["offer"])
        before, member.vitals, member.vitals_at = member.vitals, Vitals(**message["vitals"]), clock.now()
        self.gpu_faults.hear(member.addr, member.hello.host, member.vitals.gpu_faults or [])
        if member.vitals.read != before.read:
            self.loading_at = member.vitals_at

    def current(self, config: PipelineConfig) -> dict[str, StageMember]:
        """The nodes that were started for this plan. A deploy is about to restart or stop the others."""
        return {addr: one for addr, one in self.connected.items() if config.expects(addr, one.hello.layers)}

    def candidates(self, config: PipelineConfig, trusted: Collection[str]) -> Present:
        """The steady nodes, and the `trusted` ones however lately they came."""
        return {
            addr: Candidate(
                addr,
                member.hello.host,
                member.assigned or member.offer.holds,
                member.loaded,
                self._capacity.fits(member, self.connected.values()),
                planned.covers if (planned := config.planned(addr)) else None,
                addr in self.gpu_faults,
            )
            for addr, member in self.current(config).items()
            if member.offer and (member.steady or addr in trusted)
        }


class History:
    """Recent events for /state.json, and recent losses, by which a flapping node is made to wait."""

    def __init__(self) -> None:
        self.events: collections.deque[dict[str, Any]] = collections.deque(maxlen=EVENTS_KEPT)
        self.failovers = 0
        self._losses: collections.deque[tuple[str, float]] = collections.deque(maxlen=1024)

    def note(self, kind: str, text: str) -> None:
        log.info("%s", text)
        self.events.append({"at": round(time.time(), 3), "kind": kind, "text": text})

    def note_loss(self, instance: str, text: str) -> None:
        self._losses.append((instance, time.monotonic()))
        self.note("lost", text)

    def settling(self, instance: str) -> float:
        since = time.monotonic() - FLAP_MEMORY
        flaps = sum(lost == instance and at > since for lost, at in self._losses)
        return SETTLING[min(flaps, len(SETTLING) - 1)]

    def note_change(self, before: Chain, after: Chain) -> None:
        if not before or before == after:
            return
        self.failovers += 1
        holders = {part.layers: part.addr for part in before}
        gone = ", ".join(sorted({part.addr for part in before} - {part.addr for part in after}))
        for part in after:
            took = f"{part.addr} serves layers {span(part.layers)}"
            if part.layers not in holders:
                self.note("takeover", took + (f", to do without {gone}." if gone else "."))
            elif part not in before:
                self.note("failover", f"{took} in place of {holders[part.layers]}.")
