"""The connected nodes, and which layers each has the memory and the weights for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.memory import Footprint, stage_footprint
from flodl_modules.module_utils.model.tensors import stage_units

from ..control import clock
from ..control.membership import Membership
from ..process import log
from ..protocol import Message, Offer, Vitals
from .assignment import Candidate, Present, span
from .config import PipelineConfig
from .history import History
from .member import StageHello, StageMember

MAX_MEMBERS = 512


class Capacity:
    """Whether a node could hold other layers than it has, by its memory now and the weights it can get."""

    def __init__(self, config: PipelineConfig, arch: Architecture) -> None:
        self._arch = arch
        self._serves_weights = bool(config.weights)
        footprint = functools.partial(
            stage_footprint, arch, context=config.context, max_requests=config.max_requests
        )
        self._footprint = functools.lru_cache(4096)(footprint)

    def fits(self, member: StageMember, members: Collection[StageMember]) -> Callable[[int, int], bool]:
        """Nodes on one host share its free memory evenly. A node always fits what it was planned for."""
        offer, vitals = member.offer, member.vitals
        if offer is None:
            return lambda start, stop: (start, stop) == member.hello.layers
        neighbours = [other for other in members if other.hello.host == member.hello.host]
        promised = sum(self._claim(other) - (other.vitals.used or 0) for other in neighbours)
        slack = max(0, (vitals.available or 0) - offer.reserve - promised) / len(neighbours)
        ram = min(offer.max_ram or math.inf, self._claim(member) + slack)
        fetches = offer.fetches and self._serves_weights

        @functools.cache
        def fits(start: int, stop: int) -> bool:
            if (start, stop) == member.hello.layers:
                return True
            if not fetches and not (
                f"layer-{start}" in offer.units
                and offer.units.issuperset(stage_units(self._arch, start, stop))
            ):
                return False
            need = self._need(member, start, stop)
            return need.ram <= ram and need.vram <= (vitals.gpu_room or 0)

        return fits

    def _claim(self, member: StageMember) -> int:
        """The RAM that it has, or will have once its caches fill."""
        need = self._need(member, *member.assigned).ram if member.assigned and member.offer else 0
        return max(need, member.vitals.used or 0)

    def _need(self, member: StageMember, start: int, stop: int) -> Footprint:
        assert member.offer
        count, most = stop - start, member.offer.gpu_layers
        first = 0 if start == 0 else self._arch.layers - count if stop == self._arch.layers else 1
        return self._footprint(  # ranges of one length cost the same, but for the model's two ends
            first,
            first + count,
            precision=member.hello.precision,
            kv_cache=member.offer.kv_cache,
            gpu_build=member.offer.gpu_build,
            gpu_layers=count if most is None else min(count, most),
        )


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

    def current(self, config: PipelineConfig) -> dict[str, StageMember]:
        """Those started for this plan. A deploy is about to restart or stop the others."""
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
            )
            for addr, member in self.current(config).items()
            if member.offer and (member.steady or addr in trusted)
        }
