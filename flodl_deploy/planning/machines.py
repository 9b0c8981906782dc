"""Hosts' memory, devices and speed, as the planner sees them.

A card's speed is read from its driver. A timed copy needs a context on a card that may be full or busy, and
its noise would move layers.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.records import Report, Reports, Surveys
from flodl_modules.module_utils.model.memory import IDLE_SHARE, TUNED_GPUS
from flodl_modules.module_utils.system.gpus.devices import DEVICE_VENDORS
from flodl_modules.module_utils.system.gpus.gpu import VULKAN
from flodl_modules.module_utils.system.gpus.vulkan import CHOICE
from flodl_modules.module_utils.system.torch_builds import BUILDS, best_build, drives

from ..config import Node

MIB = 2**20
FREE_STEP = 2e9  # GPUs whose free memory is closer than this count as equal

Gpu = Mapping[str, Any]
Held = Mapping[str, Mapping[str, int]]  # by addr, a running stage's bytes on each of its GPUs, in order


class Pool(NamedTuple):
    """RAM under one limit: a kernel's, or a cgroup's. Hosts that name the same pool share it."""

    total: int
    free: int  # with what our own running services would give back


@dataclass(frozen=True)
class Machine:
    pools: Mapping[str, Pool]
    cores: int = 1
    copy_gbps: float | None = None
    gpus: Mapping[str, Gpu] = field(default_factory=dict)  # by the addr of the node that gets it
    round_trips: Mapping[str, float] = field(default_factory=dict)  # seconds, by the other host
    more_gpus: Mapping[str, Sequence[Gpu]] = field(default_factory=dict)  # a node's cards after its first

    @property
    def has_gpu_build(self) -> bool:
        """Whether its torch is built for a GPU."""
        return any(gpu["vendor"] != VULKAN for gpu in self.gpus.values())

    def cards_of(self, node: Node) -> list[Gpu]:
        first = self.gpus.get(node.addr)
        return [first, *self.more_gpus.get(node.addr, ())] if first else []

    def mask_for(self, node: Node) -> dict[str, str]:
        """The environment in which a node sees its own GPUs alone, in order."""
        cards = self.cards_of(node)
        gpu = self.gpus.get(node.addr)
        if gpu is None or gpu["vendor"] == "apple":
            return {}
        if gpu["vendor"] == "amd":
            return {"ROCR_VISIBLE_DEVICES": ",".join(str(card["index"]) for card in cards)}
        if gpu["vendor"] == VULKAN:  # the loader's order may differ from one process to the next
            return {CHOICE: gpu["uuid"] or str(gpu["index"])}
        if gpu["vendor"] == "intel":
            return {"ZE_FLAT_DEVICE_HIERARCHY": "FLAT", "ZE_AFFINITY_MASK": str(gpu["index"])}
        mask = ",".join(card["uuid"] or str(card["index"]) for card in cards)
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": mask}


def gpu_name(gpu: Gpu) -> str:
    return str(gpu["uuid"] or f"{gpu['vendor']}-{gpu['index']}")


def machines_of(
    nodes: Sequence[Node], reports: Reports, surveys: Surveys, held: Held, *, keeping: Collection[str] = ()
) -> dict[str, Machine]:
    """Each surveyed host as a `Machine`. A running stage in `keeping` gets no card that it lacks."""
    named = {host: _pools_of(host, reports[host]) for host in surveys}
    pools = {}
    for name in {name for theirs in named.values() for name in theirs}:
        sharing = [host for host in surveys if name in named[host]]
        ours = sum(agent["rss"] for host in sharing for agent in surveys[host]["agents"].values())
        total, free = map(min, zip(*(named[host][name] for host in sharing), strict=True))
        pools[name] = Pool(total, min(total, free + ours))
    machines = {}
    taken: set[tuple[str, str]] = set()
    left: dict[str, dict[tuple[str, str], Gpu]] = {}  # each host's cards that are no node's first
    for host in sorted(surveys):
        report, kernel = reports[host], next(iter(named[host]))
        mine = [node for node in nodes if node.host == host]
        sharing = [other for other in surveys if kernel in named[other]]
        ours_here = [
            (name, size)
            for node in nodes
            for name, size in held.get(node.addr, {}).items()
            if node.host == host or (node.host in sharing and name.startswith("GPU-"))
        ]
        spare: list[Gpu] = [
            {**gpu, "free": _free(gpu, ours_here)}
            for gpu in report["gpus"]
            if gpu["offered"] and (kernel, gpu["uuid"]) not in taken
        ]
        gpus = _assign_gpus(host, mine, spare, held)
        taken |= {(kernel, gpu["uuid"]) for gpu in gpus.values() if gpu["uuid"]}
        left[host] = {(kernel if gpu["uuid"] else host, gpu_name(gpu)): gpu for gpu in spare}
        trips = {pair["to"]: pair["rtt_ms"] / 1000 for pair in report["pairs"] if pair["rtt_ms"] is not None}
        cpu = report["cpu"]
        assert cpu
        own = {name: pools[name] for name in named[host]}
        machines[host] = Machine(own, cpu["cores"], cpu["copy_gbps"], gpus, trips)
    more = _deal_cards(nodes, machines, left, taken, {addr: held[addr] for addr in keeping if addr in held})
    return {host: replace(machine, more_gpus=more) for host, machine in machines.items()}


def _deal_cards(
    nodes: Sequence[Node],
    machines: Mapping[str, Machine],
    left: Mapping[str, Mapping[tuple[str, str], Gpu]],
    taken: set[tuple[str, str]],
    kept: Held,
) -> dict[str, list[Gpu]]:
    """Deal the cards that are `left` to the nodes in turn. A node in `kept` gets just those that it holds."""
    takers = [
        node
        for node in nodes
        if node.role != "draining" and node.host in machines and node.addr in machines[node.host].gpus
    ]
    more: dict[str, list[Gpu]] = {node.addr: [] for node in takers}
    for node in takers:
        keys = {key[1]: key for key in left[node.host] if key not in taken}
        for key in (keys[name] for name in kept.get(node.addr, ()) if name in keys):
            more[node.addr].append(left[node.host][key])
            taken.add(key)
    takers = [node for node in takers if node.addr not in kept]
    while takers:
        node = takers.pop(0)
        for key, gpu in left[node.host].items():
            if key not in taken and _may_add(node, machines[node.host], more[node.addr], gpu):
                more[node.addr].append(gpu)
                taken.add(key)
                takers.append(node)
                break
    return more


def _may_add(node: Node, machine: Machine, added: Sequence[Gpu], gpu: Gpu) -> bool:
    """Whether a node can use one more card: an idle one that the host's torch drives, within its cap."""
    cards = [machine.gpus[node.addr], *added]
    build = best_build(BUILDS, list(machine.gpus.values()))
    return (
        gpu["vendor"] in map(DEVICE_VENDORS.get, TUNED_GPUS)
        and not (cards[0]["unified"] or gpu["unified"])
        and gpu["vendor"] == cards[0]["vendor"]
        and build is not None
        and drives(BUILDS[build], gpu)
        and _is_idle(gpu)
        and (node.max_ram_gb is None or sum(card["free"] for card in cards) < node.max_ram_gb * 1e9)
    )


def _pools_of(host: str, report: Report) -> dict[str, Pool]:
    """The host's memory pools by name, with the kernel's first."""
    listed: list[dict[str, Any]] = report["memory_pools"] or [{"id": host, **(report["memory"] or {})}]
    return {pool["id"]: Pool(pool["total"], pool["available"]) for pool in listed}


def _free(gpu: Gpu, ours: Sequence[tuple[str, int]]) -> int:
    """The GPU's free bytes, with what our own running stages would give back."""
    total: int = gpu["vram_mb"] * MIB
    if gpu["unified"]:  # what is free of it counts in its host's pools
        return total
    return min(total, int(gpu["free_mb"]) * MIB + sum(size for name, size in ours if name == gpu_name(gpu)))


def _assign_gpus(host: str, nodes: Sequence[Node], spare: list[Gpu], held: Held) -> dict[str, Gpu]:
    """Each node keeps the GPU that it runs on, or gets the emptiest that is left. Apple's is shared."""
    assigned: dict[str, Gpu] = {}
    sharing = sum("metal" in node.devices and node.role != "draining" for node in nodes)
    for node in sorted(nodes, key=lambda n: (n.role == "draining", n.any_device, n.addr not in held)):
        vendors = {DEVICE_VENDORS[device] for device in node.devices if device in DEVICE_VENDORS}
        fitting = [
            gpu
            for gpu in spare
            if gpu["vendor"] in vendors or (node.any_device and _is_worthwhile(gpu, assigned.values()))
        ]
        if fitting:
            own = next(iter(held.get(node.addr, ())), None)
            others = [name for one in nodes if one is not node for name in held.get(one.addr, ())]
            gpu = max(fitting, key=functools.partial(_preference, own, others, [*assigned.values()]))
            if gpu["vendor"] == "apple":
                assigned[node.addr] = {**gpu, "free": gpu["free"] // max(1, sharing + node.any_device)}
            else:
                assigned[node.addr] = gpu
                spare.remove(gpu)
        elif vendors and node.role != "draining":
            cause = f"{host} has no free GPU for device {'+'.join(node.devices)} of {node.addr}."
            fix = "Each such node needs its own: set device: cpu."
            raise refuse("no-gpu", cause, fix, permanent=True).on(host)
    return assigned


def _preference(
    own: str | None, others: Sequence[str], assigned: Sequence[Gpu], gpu: Gpu
) -> tuple[float, ...]:
    """Ranks a GPU for a node. An idle one comes before another node's, which would have to restart."""
    driven, name = _share_a_torch_build([*assigned, gpu]), gpu_name(gpu)
    idle = name not in others and _is_idle(gpu)
    return (
        driven,
        name == own,
        not gpu["unified"],
        bool(others) and idle,
        gpu["free"] // FREE_STEP,
        -gpu["index"],
    )


def _is_idle(gpu: Gpu) -> bool:
    return bool(gpu["free"] >= IDLE_SHARE * gpu["vram_mb"] * MIB > 0)


def _is_worthwhile(gpu: Gpu, assigned: Iterable[Gpu]) -> bool:
    """Whether a node that names no device should take it. Of integrated GPUs only Apple's surely works."""
    is_card = not gpu["unified"] and gpu["vendor"] != VULKAN
    return (gpu["vendor"] == "apple" or is_card) and _share_a_torch_build([*assigned, gpu])


def _share_a_torch_build(gpus: Sequence[Gpu]) -> bool:
    return any(all(drives(build, gpu) for gpu in gpus) for build in BUILDS.values())
