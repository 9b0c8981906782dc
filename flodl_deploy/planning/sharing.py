"""Places several pipelines on hosts that they may share, so that they fit together.

Deployed pipelines whose settings are unchanged keep their layers, GPUs and caches. The others are placed in
what those leave, and get their caches only once every one has its layers.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from flodl_modules.module_utils.base.findings import Refusal, gb
from flodl_modules.module_utils.base.records import Reports, Surveys

from ..config import Node, Pipeline
from .assignment import Assignment
from .capacity import TOKENIZER_BYTES
from .deployed import held_cards, running_stages
from .machines import Machine, Pool, machines_of

Assign = Callable[[Mapping[str, Machine] | None], Assignment]  # `Assignment.of`, but for its `shared`
_LACKS_MEMORY = ("model-too-large", "standby-too-small", "drain-refused")


def assign_together(
    pipelines: Sequence[tuple[Pipeline, Assign]],
    reports: Reports,
    surveys: Surveys,
    left_out: Collection[str],
) -> list[Assignment]:
    if len(pipelines) == 1:
        return [pipelines[0][1](None)]
    nodes = [node for pipeline, _ in pipelines for node in pipeline.nodes if node.host not in left_out]
    surveys = {name: survey for name, survey in surveys.items() if name not in left_out}
    held = held_cards(nodes, surveys, running_stages(nodes, surveys))
    unmoved = machines_of(nodes, reports, surveys, held, keeping=held)
    done: dict[int, Assignment] = {}
    for at, (_, assign) in enumerate(pipelines):
        with contextlib.suppress(Refusal):  # it is placed again below, where a refusal has the right figures
            if (alone := assign(unmoved)).kept:
                done[at] = alone
    kept = [node.addr for at in done for node in pipelines[at][0].nodes]
    machines = machines_of(nodes, reports, surveys, held, keeping=kept)

    def beside_the_others(at: int) -> Assignment:
        pipeline, assign = pipelines[at]
        others = [one for other, one in done.items() if other != at]
        taken = _taken(others, pipeline)
        try:
            return assign({host: _less(machine, taken) for host, machine in machines.items()})
        except Refusal as refusal:
            raise _naming_others(refusal, pipeline.nodes, machines, taken) from None

    # A pipeline with few hosts has little choice, so it goes first.
    fresh = sorted(set(range(len(pipelines))) - set(done), key=lambda at: (_hosts(pipelines[at][0]), at))
    for at in fresh:
        done[at] = _without_cache(beside_the_others(at))
    for at in list(done):
        done[at] = beside_the_others(at)
    return [done[at] for at in sorted(done)]


def _hosts(pipeline: Pipeline) -> int:
    return len({node.host for node in pipeline.nodes})


def _without_cache(assignment: Assignment) -> Assignment:
    """The assignment with only the floor of its KV cache."""
    stages = [replace(stage, blocks=None) for stage in assignment.layout.stages]
    return replace(assignment, layout=replace(assignment.layout, stages=stages))


def _taken(others: Sequence[Assignment], own: Pipeline) -> Counter[str]:
    """By pool, the RAM of their stages with full caches, and of their tokenizers in the controller."""
    taken: Counter[str] = Counter()
    read = {own.model}  # copies share a tokenizer
    for placement, layout in ((one.placement, one.layout) for one in others):
        capacity = placement.capacity
        for stage in layout.stages:
            size = capacity.drawn(capacity.sized(stage, stage.blocks))
            taken.update(dict.fromkeys(capacity.pools_of(stage.node.host), size))
        if placement.pipeline.model not in read:
            read.add(placement.pipeline.model)
            size = TOKENIZER_BYTES * placement.architecture.vocab
            taken.update(dict.fromkeys(capacity.controller_pools, size))
    return taken


def _less(machine: Machine, taken: Counter[str]) -> Machine:
    pools = {
        name: Pool(*(max(0, size - taken[name]) for size in pool)) for name, pool in machine.pools.items()
    }
    return replace(machine, pools=pools)


def _naming_others(
    refusal: Refusal, nodes: Sequence[Node], machines: Mapping[str, Machine], taken: Counter[str]
) -> Refusal:
    first, *rest = refusal.findings
    hosts = dict.fromkeys(node.host for node in nodes if node.host in machines)
    sizes = {host: max(taken[name] for name in machines[host].pools) for host in hosts}
    shares = ", ".join(f"{gb(size)} of {host}" for host, size in sizes.items() if size)
    if first.code not in _LACKS_MEMORY or not shares:
        return refusal
    cause = f"{first.cause} The other pipelines take {shares}."
    fix = f"{first.fix} Or lower their max_requests or max_ram_gb, which restarts them."
    return Refusal([replace(first, cause=cause, fix=fix), *rest], permanent=refusal.permanent)
