"""Whether a node could hold other layers than it has: its memory now, and the weights within its reach."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.memory import Footprint, stage_footprint
from flodl_modules.module_utils.model.tensors import stage_units

from .config import ControllerConfig
from .member import StageMember


class Capacity:
    def __init__(self, config: ControllerConfig, arch: Architecture) -> None:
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
        mates = [other for other in members if other.hello.host == member.hello.host]
        promised = sum(self._claim(other) - (other.vitals.used or 0) for other in mates)
        slack = max(0, (vitals.available or 0) - offer.reserve - promised) / len(mates)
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
