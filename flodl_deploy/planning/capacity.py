"""The memory that a stage takes on its node, and the limits that it must stay within."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.memory import Footprint, stage_footprint

from ..config import Node
from .machines import Gpu, Machine, gpu_name

Range = tuple[int, int]
CONTROLLER_BYTES = 190_000_000  # Python, the web server, transformers and a full queue of requests
TOKENIZER_BYTES = 1500  # per entry of the vocabulary, at its peak while the controller reads it


@dataclass(frozen=True)
class Stage:
    """A node with its layers, and the memory that they take."""

    node: Node  # with the precision that the ladder chose
    layers: Range
    ram: int  # upper estimates of its peaks
    vram: int = 0
    gpu_layers: int | None = None  # how many of its first layers go on its first device; None: all
    gpu: str | None = None  # which one of its host
    covers: str | None = None  # the addr of the stage that this standby copies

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

    def footprint(self, node: Node, start: int, stop: int, on_gpu: int = 0, build: bool = False) -> Footprint:
        return stage_footprint(
            self.architecture,
            start,
            stop,
            precision=node.number_format,
            context=self.context,
            max_requests=self.max_requests,
            kv_cache=node.kv_cache,
            gpu_layers=on_gpu,
            gpu_build=build,
            kv_bytes_per_layer_token=self.kv_bytes_per_layer_token,
        )


class Limit(NamedTuple):
    """One bound on memory, and what some stages would take of it."""

    kind: str  # "cap" (max_ram_gb), "vram" or "ram"
    nodes: tuple[Node, ...]
    need: int
    allows: float

    @property
    def excess(self) -> float:
        return max(0.0, self.need - self.allows)


class Capacity:
    """Sizes stages and checks them against the hosts' memory. A host not in `machines` has no limit."""

    def __init__(
        self, load: Load, machines: Mapping[str, Machine], reserve: float, controller: str | None = None
    ) -> None:
        self.load, self.machines, self.reserve, self.controller = load, machines, reserve, controller
        self.layers = load.architecture.layers
        self.pools = {
            name: pool.free - reserve for machine in machines.values() for name, pool in machine.pools.items()
        }
        for name in self.pools_of(controller):
            self.pools[name] -= CONTROLLER_BYTES + TOKENIZER_BYTES * load.architecture.vocab
        self.stage = functools.cache(self._stage)
        self.draw = functools.cache(self._draw)

    def pools_of(self, host: str | None) -> Sequence[str]:
        return list(self.machines[host].pools) if host and host in self.machines else []

    def gpu_of(self, node: Node) -> Gpu | None:
        return self.machines[node.host].gpus.get(node.addr) if node.host in self.machines else None

    def is_unified(self, node: Node) -> bool:
        return bool((self.gpu_of(node) or {}).get("unified"))

    def _stage(self, node: Node, start: int, stop: int) -> Stage:
        """The stage with these layers. With `+cpu`, as many as fit go on the GPU."""

        def overflows(count: int | None) -> bool:
            return self.divided(node, start, stop, count).vram > min(cap_of(node), self.vram_of(node))

        if len(node.devices) == 1 or not overflows(None):
            return self.divided(node, start, stop, None)
        return self.divided(
            node, start, stop, bisect.bisect_left(range(1, stop - start), True, key=overflows)
        )

    def divided(self, node: Node, start: int, stop: int, gpu_layers: int | None) -> Stage:
        """The stage with that many layers on its GPU; with None, all on its first device."""
        on_gpu = (node.devices[0] != "cpu") * (stop - start if gpu_layers is None else gpu_layers)
        build = node.host in self.machines and bool(self.machines[node.host].gpus)
        ram, vram = self.load.footprint(node, start, stop, on_gpu, build)
        gpu = self.gpu_of(node)
        return Stage(node, (start, stop), ram, vram, gpu_layers, gpu_name(gpu) if gpu else None)

    def ram_of(self, node: Node) -> float:
        """The RAM that a node could have if it were alone on its machine."""
        return min((self.pools[name] for name in self.pools_of(node.host)), default=math.inf)

    def vram_of(self, node: Node) -> float:
        gpu = self.gpu_of(node)
        return int(gpu["free"]) if gpu else math.inf

    def drawn(self, stage: Stage) -> int:
        """What a stage takes of its machine's RAM."""
        return stage.bytes if self.is_unified(stage.node) else stage.ram

    def _draw(self, node: Node, start: int, stop: int) -> tuple[int, float]:
        """The RAM that these layers take, and the most by which they exceed a limit of the node's own."""
        stage = self.stage(node, start, stop)
        return self.drawn(stage), max(limit.excess for limit in self._own_limits(stage))

    def _own_limits(self, stage: Stage) -> Iterator[Limit]:
        yield Limit("cap", (stage.node,), max(self.drawn(stage), stage.vram), cap_of(stage.node))
        if stage.vram:
            yield Limit("vram", (stage.node,), stage.vram, self.vram_of(stage.node))

    def exceeded(self, stages: Sequence[Stage]) -> list[Limit]:
        """The limits that these stages would exceed together. Of nested pools, only the tightest counts."""
        limits = [limit for stage in stages for limit in self._own_limits(stage)]
        shared: dict[tuple[Node, ...], Limit] = {}
        for name in sorted(self.pools, key=self.pools.__getitem__):
            if users := [stage for stage in stages if name in self.pools_of(stage.node.host)]:
                nodes = tuple(stage.node for stage in users)
                shared.setdefault(nodes, Limit("ram", nodes, sum(map(self.drawn, users)), self.pools[name]))
        return [limit for limit in (*limits, *shared.values()) if limit.excess]

    def budgets(self, stage: Stage, stages: Sequence[Stage]) -> tuple[float, float]:
        """The RAM that a stage may take beside the others, and its GPU's memory."""
        ram = cap_of(stage.node)
        for name in self.pools_of(stage.node.host):
            others = [one for one in stages if one is not stage and name in self.pools_of(one.node.host)]
            ram = min(ram, self.pools[name] - sum(map(self.drawn, others)))
        return max(0.0, ram), min(cap_of(stage.node), self.vram_of(stage.node))


def cap_of(node: Node) -> float:
    """The node's max_ram_gb in bytes."""
    return math.inf if node.max_ram_gb is None else int(node.max_ram_gb * 1e9)
