"""The live assignment: what last served, what is being tried, and when layers may move at all."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from flodl_modules.module_utils.base.files import digest, write_json
from flodl_modules.module_utils.base.layout import read_stored

from ..control import clock
from ..process import log
from .assignment import Chain, Present, Seat, is_whole, mend
from .config import ControllerConfig

FORMAT = 1
RESTART_GRACE = 30.0  # for nodes to find a controller that has just started


class Placement:
    def __init__(self, config: ControllerConfig, layers: int) -> None:
        self._layers = layers
        self._file = config.state_dir / "assignment.json"
        stored = read_stored(self._file) or {}
        try:
            self.epoch, held_until = int(stored["epoch"]), float(stored["held_until"])
            self._plan, self._served = str(stored["plan"]), bool(stored["served"])
            self.chain: Chain = tuple(
                Seat(addr, host, (start, stop)) for addr, host, start, stop in stored["chain"]
            )
        except (KeyError, TypeError, ValueError):
            self.epoch, held_until, self._plan, self._served, self.chain = 0, 0.0, "", False, ()
        left = min(held_until - time.time(), config.stall_timeout)  # clocks get set back
        self._held_until = clock.now() + left
        self._trial: Chain = ()
        self._barred: list[str] = []  # nodes blamed for a fault; the last is being done without
        self._after_loss = False
        self._settled_at = clock.now() + RESTART_GRACE
        self.follow(config)
        write_json(self._file, self._record())  # a folder that cannot be written should show at once

    def follow(self, config: ControllerConfig) -> None:
        """Take up a plan. One that splits the layers as before leaves a failover in place."""
        self._config = config
        plan = digest([config.signature, [[seat.addr, *seat.layers] for seat in config.chain]])
        known = config.discovers or all(config.planned(seat.addr) for seat in self.chain)
        if plan != self._plan or not known:
            self._plan, self._served = plan, False
            self.return_to_plan()
        if not self._served:  # a first start may be slow, and the plan should get its turn
            self._settled_at = clock.now() + config.stall_timeout * bool(config.chain)

    def return_to_plan(self) -> None:
        self.chain, self._trial, self._barred, self._after_loss = self._config.chain, (), [], False

    @property
    def wanted(self) -> Chain:
        return self._trial or self.chain

    @property
    def held(self) -> bool:
        return clock.now() < self._held_until

    def hold(self, seconds: float) -> None:
        """A deploy restarts nodes, and perhaps the controller, and that is no reason to move layers."""
        self._held_until = clock.now() + seconds
        self._store()

    def release(self) -> None:
        if self.held:
            self.hold(0)

    def choose(self, present: Present) -> Chain | None:
        """The chain to form from these nodes. It stays the choice for as long as it is whole."""
        self._trial = self.best(present) or ()
        return self._trial or None

    def best(self, present: Present) -> Chain | None:
        if self.held or clock.now() < self._settled_at:
            if is_whole(self.chain, present):
                return self.chain
            if not self.chain or any(seat.addr not in present for seat in self.chain):
                return None  # else one is back without the room or the weights, and waiting will not help
        for nodes in (_without(present, self._barred[-1:]), present)[not self._barred :]:
            if is_whole(self._trial, nodes):
                return self._trial
            if not self._after_loss and is_whole(self.chain, nodes):
                return self.chain
            if chain := mend(self.chain, nodes, self._layers):
                return chain
        return None

    def note_loss(self) -> None:
        self._after_loss, self._trial = True, ()

    def blame(self, suspects: Sequence[str], present: Present) -> bool:
        """Do without one of these nodes, if the rest can serve. A pipeline that never has must be mended."""
        for addr in suspects if self._served and not self.held else ():
            if addr not in self._barred and mend(self.chain, _without(present, [addr]), self._layers):
                self._barred.append(addr)
                self._trial = ()
                return True
        self._barred, self._trial = [], ()
        return False

    def commit(self, chain: Chain) -> None:
        """The chain has formed. Only now is it stored, so a failover that came to nothing leaves no trace."""
        self.chain, self._trial, self._barred = chain, (), []
        self._served, self._after_loss, self._settled_at = True, False, 0.0
        self._store()

    def _record(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "epoch": self.epoch,
            "plan": self._plan,
            "served": self._served,
            "held_until": time.time() + self._held_until - clock.now() if self.held else 0.0,
            "chain": [[seat.addr, seat.host, *seat.layers] for seat in self.chain],
        }

    def _store(self) -> None:
        try:
            write_json(self._file, self._record())
        except OSError as error:  # a full disk must not stop a failover
            log.warning("Cannot store %s: %s. A restart will forget it.", self._file, error.strerror)


def _without(present: Present, addrs: Sequence[str]) -> Present:
    return {addr: node for addr, node in present.items() if addr not in addrs}
