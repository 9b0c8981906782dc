"""A pipeline's connected nodes: their admission, the layers that each could hold, and recent events."""

from __future__ import annotations

import collections
import functools
import math
import operator
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from flodl_modules.module_utils.base.findings import OUT_OF_MEMORY, Finding, Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.cuts import cut_before, cuts_of, has_equal_layers
from flodl_modules.module_utils.model.memory import Footprint, divide_layers, stage_footprint
from flodl_modules.module_utils.model.precision import Precision, parse_precision
from flodl_modules.module_utils.model.tensors import stage_units

from ..control import clock
from ..control.admission import REDEPLOY, bad_hello
from ..control.membership import Member, Membership
from ..process import log
from ..protocol import LOADING_SILENCE_LIMIT, Message, Offer, Range, Vitals, printable
from .assignment import Candidate, Chain, Present, span
from .config import PipelineConfig

MAX_MEMBERS = 512
EVENTS_KEPT = 50
FLAP_MEMORY = 120.0  # seconds for which a lost connection counts against a node
# A spare that has just connected waits this long before it may take a place, by how often its process has
# lost the connection of late. The shortest lets the others of a general outage return first.
SETTLING = (1.5, 1.5, 1.5, 5.0, 10.0, 20.0, 40.0, 60.0)
_TEXTS = ("instance", "release", "addr", "host", "ip", "device")
_FIELDS = {
    **dict.fromkeys((*_TEXTS, "precision", "signature"), str),
    **dict.fromkeys(("port", "context", "max_requests"), int),
    "layers": list,
}
_SMOOTHING = 0.1  # the weight of the latest step in a node's mean times


@dataclass(frozen=True)
class StageHello:
    """What a node says of itself when it connects."""

    instance: str
    release: str
    addr: str
    host: str
    ip: str
    precision: Precision
    device: str
    port: int
    layers: Range | None  # those that a deploy planned it for


def check_hello(config: PipelineConfig, node: Message) -> StageHello:
    """Refuse a node that does not match the plan. Not for good: in a deploy, either end may restart first."""
    if any(type(node.get(key)) is not kind for key, kind in _FIELDS.items()):
        raise bad_hello("sent an incomplete hello")
    addr, planned = printable(node["addr"]), config.planned(node["addr"])
    if planned is None and (node["layers"] or not config.discovers):
        known = ", ".join(stage.addr for stage in config.stages)
        fix = REDEPLOY if node["layers"] else "Set cluster.controller.join.discovery, and deploy again."
        raise refuse("unknown-node", f"{addr} is not in the controller's plan ({known}).", fix)
    if node["signature"] != config.signature:
        cause = (
            f"{addr} has a model with signature {printable(node['signature'])}; "
            f"the controller serves {config.model_name}, signature {config.signature}."
        )
        raise refuse("wrong-model", cause, REDEPLOY)
    if planned and tuple(node["layers"]) != planned.layers:
        theirs = printable(":".join(map(str, node["layers"]))) or "none"
        cause = f"{addr} has layers {theirs}; the plan gives it {span(planned.layers)}."
        raise refuse("wrong-layers", cause, REDEPLOY)
    if node["context"] < config.context or node["max_requests"] < config.max_requests:
        cause = (
            f"{addr} has room for {node['max_requests']} requests of {node['context']} tokens; "
            f"the controller runs {config.max_requests} of {config.context}."
        )
        raise refuse("wrong-capacity", cause, REDEPLOY)
    precision = parse_precision(node["precision"])
    texts = {name: printable(node[name], 300) for name in _TEXTS}
    return StageHello(**texts, precision=precision, port=node["port"], layers=tuple(node["layers"]) or None)


@dataclass
class StepTimes:
    """How a node's steps have gone of late."""

    steps: int = 0
    busy_seconds: float = 0.0
    step_ms: float | None = None
    hop_ms: float | None = None

    def note(self, seconds: float, hop: float | None) -> None:
        self.steps += 1
        self.busy_seconds += seconds
        self.step_ms = _blend(self.step_ms, seconds * 1000)
        if hop is not None:
            self.hop_ms = _blend(self.hop_ms, hop * 1000)


def _blend(mean: float | None, value: float) -> float:
    return value if mean is None else mean + _SMOOTHING * (value - mean)


class StageMember(Member):
    """An admitted node: the layers assigned to it, and what it has reported."""

    def __init__(self, hello: StageHello, heartbeat: float, steady_at: float) -> None:
        super().__init__(hello.addr, hello.instance)
        self.hello = hello
        self.addr = hello.addr
        self.heartbeat = heartbeat
        self.steady_at = steady_at  # from when it may take another's place
        self.assigned: Range | None = None
        self.joined_at: float | None = None  # when it had first loaded
        self.gpus: list[str] = []
        self.kernel: str | None = None
        self.draft: str | None = None  # the name of the draft model that it has loaded
        self.no_draft: str | None = None  # or why it could not
        self.blocks = 0  # in its KV cache
        self.chunk = 0  # the most positions in a step
        self.offer: Offer | None = None
        self.fault: Finding | None = None  # why its process is about to end
        self.vitals = Vitals()
        self.vitals_at = 0.0
        self.times = StepTimes()
        self._loaded: Range | None = None
        self._orders = 0

    @property
    def loaded(self) -> bool:
        return self._loaded is not None

    @property
    def steady(self) -> bool:
        return clock.now() >= self.steady_at

    @property
    def silence_limit(self) -> float:
        return self.heartbeat if self.joined_at else max(self.heartbeat, LOADING_SILENCE_LIMIT)

    def assign(self, layers: Range | None, draft: Message | None = None) -> None:
        if layers and layers != self.assigned:
            self.assigned, self._loaded = layers, None
            self._orders += 1
            self.send("assign", layers=layers, order=self._orders, draft=draft)

    def mark_loaded(self, message: Message) -> None:
        """A node answers every order, and only its answer to the last one counts."""
        if message["order"] == self._orders:
            self.blocks, self.chunk = int(message["blocks"]), int(message["chunk"])
            self._loaded, self.joined_at = self.assigned, self.joined_at or time.monotonic()
            self.gpus = [printable(name) for name in message["gpus"]]
            self.kernel = printable(message["kernel"], 200)
            self.draft, self.no_draft = (
                printable(message[key], 400) if message.get(key) else None for key in ("draft", "no_draft")
            )


class Capacity:
    """Whether a node could hold other layers than it has, by its memory now and the weights it can get.

    Other layers need only the floor of the KV cache: to take them, a node makes its pool smaller and may go
    without the draft model. Its neighbours on the host keep both.
    """

    def __init__(self, config: PipelineConfig, arch: Architecture) -> None:
        self._arch, self._context, self._draft = arch, config.context, config.draft_architecture
        self._serves_weights, self._cuts = bool(config.weights), frozenset(cuts_of(arch))
        self._is_even = has_equal_layers(arch)
        footprint = functools.partial(
            stage_footprint, arch, context=config.context, max_requests=config.max_requests
        )
        self._footprint = functools.lru_cache(4096)(footprint)
        self.others: Callable[[str], int] = lambda host: 0  # the same as `promised`, for other pipelines
        self._divide = functools.lru_cache(4096)(functools.partial(divide_layers, arch))

    def fits(self, member: StageMember, members: Collection[StageMember]) -> Callable[[int, int], bool]:
        """Nodes on one host share its free memory evenly. A node always fits what it was planned for."""
        offer, vitals = member.offer, member.vitals
        if offer is None:
            return lambda start, stop: (start, stop) == member.hello.layers
        neighbours = [other for other in members if other.hello.host == member.hello.host]
        promised = self.promised(member.hello.host, members) + self.others(member.hello.host)
        slack = max(0, (vitals.available or 0) - offer.reserve - promised) / len(neighbours)
        ram = min(offer.max_ram or math.inf, self._claim(member) + slack)
        fetches = offer.fetches and self._serves_weights

        @functools.cache
        def fits(start: int, stop: int) -> bool:
            if (start, stop) == member.hello.layers:
                return True
            if start not in self._cuts or stop not in self._cuts:
                return False
            if not fetches and not (
                f"layer-{start}" in offer.units
                and offer.units.issuperset(stage_units(self._arch, start, stop))
            ):
                return False
            need = self._need(member, start, stop)
            on_cards = all(map(operator.le, need.cards, vitals.gpu_rooms or [0]))
            return need.ram <= ram and need.vram <= (offer.max_ram or math.inf) and on_cards

        return fits

    def promised(self, host: str, members: Collection[StageMember]) -> int:
        """The RAM that this host's nodes have yet to take."""
        return sum(self._claim(one) - (one.vitals.used or 0) for one in members if one.hello.host == host)

    def _claim(self, member: StageMember) -> int:
        """The RAM that it has, or will have once its caches fill."""
        assigned = member.assigned if member.offer else None
        need = self._need(member, *assigned, as_loaded=member.loaded).ram if assigned else 0
        return max(need, member.vitals.used or 0)

    def _need(self, member: StageMember, start: int, stop: int, *, as_loaded: bool = False) -> Footprint:
        assert member.offer
        count, most = stop - start, member.offer.gpu_layers
        first = 0 if start == 0 else self._arch.layers - count if stop == self._arch.layers else 1
        first = first if self._is_even else start
        border = cut_before(self._arch, first + (count if most is None else min(count, most)))
        rooms = tuple(member.vitals.gpu_rooms) or (0,)
        return self._footprint(  # with equal layers, ranges of one length cost the same, but for the ends
            first,
            first + count,
            precision=member.hello.precision,
            blocks=member.blocks if as_loaded else None,
            draft=self._draft if as_loaded and member.draft else None,
            kv_cache=member.offer.kv_cache,
            gpu_build=member.offer.gpu_build,
            device=member.hello.device,
            gpu_layers=self._divide(first, border, rooms, member.hello.precision, self._context),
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
        """A pong, an offer, or word that it has loaded or has run out of memory."""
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
