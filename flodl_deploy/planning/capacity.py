"""The memory that a stage takes on its node, and the limits that it must stay within."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.cuts import cuts_of, has_equal_layers
from flodl_modules.module_utils.model.memory import (
    TUNED_GPUS,
    Footprint,
    divide_layers,
    draft_bytes,
    stage_footprint,
)

from ..config import Node
from .machines import Gpu, Machine, gpu_name

Range = tuple[int, int]
# Python, the web server and transformers. It counts only beside a stage. A full queue of requests comes on
# top, out of the host's reserve.
CONTROLLER_BYTES = 135_000_000
TOKENIZER_BYTES = 1850  # per entry of the vocabulary: the tokenizer, and the index that grammars need


class Card(NamedTuple):
    """One GPU's part of a stage."""

    name: str  # empty where the host was not probed
    layers: int
    vram: int


@dataclass(frozen=True)
class Stage:
    """A node with its layers, and the memory that they take with the floor of the KV cache."""

    node: Node  # with the precision that the ladder chose
    layers: Range
    ram: int  # upper estimates of its peaks
    cards: tuple[Card, ...] = ()
    gpu_layers: int | None = None  # how many of its first layers go on its first device; None: all
    covers: str | None = None  # the addr of the stage that this standby copies
    blocks: int | None = None  # of its KV cache, once all stages are placed

    @property
    def vram(self) -> int:
        return sum(card.vram for card in self.cards)

    @property
    def gpu(self) -> str | None:
        """The name of its first GPU."""
        return (self.cards[0].name or None) if self.cards else None

    @property
    def role(self) -> str:
        return "standby" if self.covers else "active"

    @property
    def service(self) -> str:
        return service_on(self.node)

    @property
    def bytes(self) -> int:
        return self.ram + self.vram

    def to_json(self) -> dict[str, Any]:
        return {
            "addr": self.node.addr,
            "host": self.node.host,
            "layers": "{}:{}".format(*self.layers),
            "precision": self.node.precision,
            "device": "+".join(self.node.devices),
            "role": self.role,
            "covers": self.covers,
        }


def service_on(node: Node) -> str:
    """The name of the service that runs the node's stage."""
    return f"node-{node.port}"


@dataclass(frozen=True)
class Load:
    """All that a stage's size depends on, besides its node and its layers."""

    architecture: Architecture
    context: int
    max_requests: int
    kv_bytes_per_layer_token: int | None = None
    draft: Architecture | None = None

    def footprint(
        self,
        node: Node,
        start: int,
        stop: int,
        on_cards: Sequence[int] = (),
        build: bool = False,
        blocks: int | None = None,
    ) -> Footprint:
        return stage_footprint(
            self.architecture,
            start,
            stop,
            precision=node.number_format,
            context=self.context,
            max_requests=self.max_requests,
            kv_cache=node.kv_cache,
            blocks=blocks,
            device=node.devices[0],
            gpu_layers=on_cards,
            gpu_build=build,
            kv_bytes_per_layer_token=self.kv_bytes_per_layer_token,
            draft=self.draft,
        )


class Limit(NamedTuple):
    """One bound on memory, and what some stages would take of it."""

    kind: str  # "cap" (max_ram_gb), "vram" or "ram"
    nodes: tuple[Node, ...]
    need: int
    allows: float
    card: str = ""  # which GPU, where the node has several

    @property
    def excess(self) -> float:
        return max(0.0, self.need - self.allows)


class Capacity:
    """Sizes stages and checks them against the hosts' memory. A host not in `machines` has no limit."""

    def __init__(
        self,
        load: Load,
        machines: Mapping[str, Machine],
        reserve: float,
        controller: str | None = None,
        standby: str | None = None,
    ) -> None:
        """`controller` and `standby` are the hosts of the controllers."""
        self.standby = standby
        self.load, self.machines, self.reserve, self.controller = load, machines, reserve, controller
        self.layers = load.architecture.layers
        # Empty where layers are alike, and a range may end at any of them.
        self.cuts = () if has_equal_layers(load.architecture) else cuts_of(load.architecture)
        self.pools = {
            name: pool.free - reserve for machine in machines.values() for name, pool in machine.pools.items()
        }
        for name in self.controller_pools:
            self.pools[name] -= CONTROLLER_BYTES + TOKENIZER_BYTES * load.architecture.vocab
        self.stage = functools.cache(self._stage)
        self.draw = functools.cache(self._draw)

    @property
    def controller_pools(self) -> list[str]:
        return [*self.pools_of(self.controller), *self.pools_of(self.standby)]

    def pools_of(self, host: str | None) -> Sequence[str]:
        return list(self.machines[host].pools) if host and host in self.machines else []

    def gpu_of(self, node: Node) -> Gpu | None:
        return self.machines[node.host].gpus.get(node.addr) if node.host in self.machines else None

    def cards_of(self, node: Node) -> Sequence[Gpu]:
        return self.machines[node.host].cards_of(node) if node.host in self.machines else []

    def is_unified(self, node: Node) -> bool:
        return bool((self.gpu_of(node) or {}).get("unified"))

    def _stage(self, node: Node, start: int, stop: int) -> Stage:
        """The stage with these layers. With `+cpu`, as many as fit go on the GPU."""

        def overflows(count: int | None) -> bool:
            stage = self.divided(node, start, stop, count)
            return stage.vram > cap_of(node) or any(limit.excess for limit in self._card_limits(stage))

        if len(node.devices) == 1 or not overflows(None):
            return self.divided(node, start, stop, None)
        counts = [cut - start for cut in cuts_of(self.load.architecture) if start <= cut < stop]
        return self.divided(node, start, stop, counts[bisect.bisect_left(counts, True, 1, key=overflows) - 1])

    def divided(self, node: Node, start: int, stop: int, gpu_layers: int | None) -> Stage:
        """The stage with that many layers on its GPUs; with None, all on its first kind of device."""
        stage = Stage(node, (start, stop), 0, gpu_layers=gpu_layers)
        if node.devices[0] == "cpu":
            return self.sized(stage)
        gpus, border = self.cards_of(node), stop if gpu_layers is None else start + gpu_layers
        capacities, names = [gpu["free"] for gpu in gpus] or [0], list(map(gpu_name, gpus)) or [""]
        load = self.load
        if load.draft and border == self.layers:
            tuned = node.devices[0] in TUNED_GPUS
            capacities[-1] -= draft_bytes(load.draft, node.number_format, load.context, tuned)
        counts = divide_layers(load.architecture, start, border, capacities, node.number_format, load.context)
        cards = tuple(Card(name, count, 0) for name, count in zip(names, counts, strict=True))
        return self.sized(replace(stage, cards=cards))

    def sized(self, stage: Stage, blocks: int | None = None) -> Stage:
        """The stage with the memory that it takes with that many blocks of KV cache, or with the floor."""
        node, counts = stage.node, [card.layers for card in stage.cards]
        build = node.host in self.machines and self.machines[node.host].has_gpu_build
        size = self.load.footprint(node, *stage.layers, counts, build, blocks)
        sizes = zip(stage.cards, size.cards or [0] * len(counts), strict=True)
        return replace(stage, ram=size.ram, cards=tuple(card._replace(vram=vram) for card, vram in sizes))

    def ram_of(self, node: Node) -> float:
        """The RAM that a node could have if it were alone on its machine."""
        return min((self.pools[name] for name in self.pools_of(node.host)), default=math.inf)

    def vram_of(self, node: Node) -> float:
        gpus = self.cards_of(node)
        return sum(int(gpu["free"]) for gpu in gpus) if gpus else math.inf

    def drawn(self, stage: Stage) -> int:
        """What a stage takes of its machine's RAM."""
        return stage.bytes if self.is_unified(stage.node) else stage.ram

    def _draw(self, node: Node, start: int, stop: int) -> tuple[int, float]:
        """The RAM that these layers take, and the most by which they exceed a limit of the node's own."""
        stage = self.stage(node, start, stop)
        return self.drawn(stage), max(limit.excess for limit in self._own_limits(stage))

    def _own_limits(self, stage: Stage) -> Iterator[Limit]:
        yield Limit("cap", (stage.node,), max(self.drawn(stage), stage.vram), cap_of(stage.node))
        yield from self._card_limits(stage)

    def _card_limits(self, stage: Stage) -> Iterator[Limit]:
        for card, gpu in zip(stage.cards, self.cards_of(stage.node), strict=False):
            if card.vram:
                yield Limit("vram", (stage.node,), card.vram, gpu["free"], card.name * (len(stage.cards) > 1))

    def exceeded(self, stages: Sequence[Stage]) -> list[Limit]:
        """The limits that these stages would exceed together."""
        return [limit for limit in self.limits(stages) if limit.excess]

    def limits(self, stages: Sequence[Stage]) -> list[Limit]:
        """Every limit on these stages. Of nested pools, only the tightest counts."""
        limits = [limit for stage in stages for limit in self._own_limits(stage)]
        shared: dict[tuple[Node, ...], Limit] = {}
        for name in sorted(self.pools, key=self.pools.__getitem__):
            if users := [stage for stage in stages if name in self.pools_of(stage.node.host)]:
                nodes = tuple(stage.node for stage in users)
                shared.setdefault(nodes, Limit("ram", nodes, sum(map(self.drawn, users)), self.pools[name]))
        return [*limits, *shared.values()]

    def budgets(self, stage: Stage, stages: Sequence[Stage]) -> tuple[float, float]:
        """The RAM that a stage may take beside the others, and its GPUs' memory."""
        ram = cap_of(stage.node)
        for name in self.pools_of(stage.node.host):
            others = [one for one in stages if one is not stage and name in self.pools_of(one.node.host)]
            ram = min(ram, self.pools[name] - sum(map(self.drawn, others)))
        return max(0.0, ram), min(cap_of(stage.node), self.vram_of(stage.node))


def cap_of(node: Node) -> float:
    """The node's max_ram_gb in bytes."""
    return math.inf if node.max_ram_gb is None else int(node.max_ram_gb * 1e9)
