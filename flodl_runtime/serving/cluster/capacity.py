"""Which layers a node has the memory and the weights for, as a failover must know."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.cuts import cut_before, cuts_of, has_equal_layers
from flodl_modules.module_utils.model.memory import Footprint, divide_layers, stage_footprint
from flodl_modules.module_utils.model.tensors import stage_units

from .config import PipelineConfig
from .member import StageMember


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
        self.others: Callable[[str], int] = lambda host: 0  # what `promised` is for the other pipelines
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
            on_cards = all(map(operator.le, need.cards, vitals.gpu_capacities or [0]))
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
        capacities = tuple(member.vitals.gpu_capacities) or (0,)
        return self._footprint(  # with equal layers, ranges of one length cost the same, but for the ends
            first,
            first + count,
            precision=member.hello.precision,
            blocks=member.blocks if as_loaded else None,
            draft=self._draft if as_loaded and member.draft else None,
            kv_cache=member.offer.kv_cache,
            gpu_build=member.offer.gpu_build,
            device=member.hello.device,
            gpu_layers=self._divide(first, border, capacities, member.hello.precision, self._context),
        )
