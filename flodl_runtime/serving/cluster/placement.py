"""Which node serves which layers now, when that may change, and when a pipeline with no plan first forms.

A chain is stored only once it has formed: when the controller's own link drops, nodes are lost one by one,
and the failovers that this suggests come to nothing.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.files import digest, write_json
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.layout import NUMBER, read_stored

from ...control import clock
from ...control.window import JoinRules, Window
from ...process import log
from .assignment import Assignment, Chain, Present, is_whole, mend, relieve
from .config import PipelineConfig

FORMAT = 1
RESTART_GRACE = 30.0  # for nodes to find a controller that has just started
_STORED = {"epoch": int, "held_until": NUMBER, "plan": str, "served": bool, "chain": [[str, str, int, int]]}


class Placement:
    """The chain that last served, and the one being tried. It is stored, to outlast a restart."""

    def __init__(self, config: PipelineConfig, layers: int, position: int = 0) -> None:
        """`position` is the pipeline's among the controller's."""
        self._layers = layers
        self._file = _file_of(config, position)
        stored = read_stored(self._file, _STORED) or {}
        self.epoch: int = stored.get("epoch", 0)
        self._plan: str = stored.get("plan", "")
        self._served: bool = stored.get("served", False)
        self.chain = _chain_of(stored) if stored else ()
        left = min(stored.get("held_until", 0) - time.time(), config.stall_timeout)  # clocks get set back
        self._held_until = clock.now() + left
        self._trial: Chain = ()  # chosen, and not yet formed
        self._barred: list[str] = []  # nodes blamed for a fault; the last is being done without
        self._failed_reliefs: set[str] = set()  # spares with which no chain formed in place of a sick node
        self._relief: set[str] = set()  # those that are being tried so
        self._after_loss = False
        self._settled_at = clock.now() + RESTART_GRACE  # until when no layers move
        self.follow(config)
        write_json(self._file, self._record())  # a folder that cannot be written should show at once

    def follow(self, config: PipelineConfig) -> None:
        """Take up a plan. One that splits the layers as before leaves a failover in place."""
        self._config = config
        plan = digest([config.signature, [[part.addr, *part.layers] for part in config.chain]])
        if plan != self._plan or not self._is_allowed(self.chain):
            self._plan, self._served = plan, False
            self.return_to_plan()
        if not self._served:  # a first start may be slow, and the plan should get its turn
            self._settled_at = clock.now() + (config.stall_timeout if config.chain else 0)

    def move_to(self, position: int) -> None:
        self._file = _file_of(self._config, position)
        self._store()

    def return_to_plan(self) -> None:
        self.chain, self._trial, self._barred, self._after_loss = self._config.chain, (), [], False

    @property
    def wanted(self) -> Chain:
        return self._trial or self.chain

    @property
    def held(self) -> bool:
        return clock.now() < self._held_until

    def hold(self, seconds: float) -> None:
        """Move no layers for this long, while a deploy restarts nodes and perhaps the controller."""
        self._held_until = clock.now() + seconds
        self._store()

    def release(self) -> None:
        if self.held:
            self.hold(0)

    def choose(self, present: Present) -> Chain | None:
        """The chain to form from these nodes. It stays the choice for as long as it is whole."""
        best = self.best(present) or ()
        self._trial = self.relieved(best, present)
        self._relief |= {part.addr for part in self._trial if part not in best}
        return self._trial or None

    def relieved(self, chain: Chain, present: Present) -> Chain:
        """The chain without its sick nodes, as far as spares allow. One with no spare serves on."""
        if not any(node.sick for node in present.values()):
            self._failed_reliefs.clear()
        if self.held or clock.now() < self._settled_at:
            return chain
        placed = {part.addr for part in chain}
        return relieve(chain, _without(present, {*self._failed_reliefs, *self._barred} - placed))

    def best(self, present: Present) -> Chain | None:
        """The whole chain of these nodes that changes least, or None if there is none or it is too soon."""
        if self.held or clock.now() < self._settled_at:
            if is_whole(self.chain, present):
                return self.chain
            if not self.chain or any(part.addr not in present for part in self.chain):
                return None  # else one is back without the room or the weights, and waiting will not help
        for nodes in [_without(present, self._barred[-1:]), present] if self._barred else [present]:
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
        """Leave out one of these nodes, if the rest can serve. Never before the pipeline has once served."""
        if relief := self._relief & {part.addr for part in self._trial}:  # the sick node is better than none
            self._failed_reliefs |= relief
            self._relief, self._trial = set(), ()
            return True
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
        self._served, self._after_loss, self._settled_at, self._relief = True, False, 0.0, set()
        self._store()

    def shared(self) -> dict[str, Any]:
        """What a stage keeps for the other controller."""
        return {key: value for key, value in self._record().items() if key in ("epoch", "plan", "chain")}

    def adopt(self, shared: dict[str, Any]) -> bool:
        """Go on from the chain that served under the other controller. False if that had another plan."""
        chain = _chain_of(shared)
        if shared["plan"] != self._plan or not self._is_allowed(chain):
            return False
        if shared["epoch"] >= self.epoch or not self.chain:
            self.chain, self._trial, self._barred = chain, (), []
        self.epoch, self._served, self._settled_at = max(self.epoch, shared["epoch"]), True, 0.0
        return True

    def _is_allowed(self, chain: Chain) -> bool:
        return self._config.discovers or all(self._config.planned(part.addr) for part in chain)

    def _record(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "epoch": self.epoch,
            "plan": self._plan,
            "served": self._served,
            "held_until": time.time() + self._held_until - clock.now() if self.held else 0.0,
            "chain": [[part.addr, part.host, *part.layers] for part in self.chain],
        }

    def _store(self) -> None:
        try:
            write_json(self._file, self._record())
        except OSError as error:  # a full disk must not stop a failover
            log.warning("Cannot store %s: %s. A restart will forget it.", self._file, error.strerror)


def _chain_of(record: dict[str, Any]) -> Chain:
    return tuple(Assignment(addr, host, (start, stop)) for addr, host, start, stop in record["chain"])


def _file_of(config: PipelineConfig, position: int) -> Path:
    return config.state_dir / (f"assignment-{position + 1}.json" if position else "assignment.json")


def _without(present: Present, addrs: Collection[str]) -> Present:
    return {addr: node for addr, node in present.items() if addr not in addrs}


class Quorum:
    """The admission window of a pipeline with no planned nodes. Each is one rank; late ones are standbys."""

    def __init__(self, rules: JoinRules | None) -> None:
        self._window = Window(rules, clock.now) if rules else None
        self._offers: dict[str, int] = {}
        self.standing = "waiting" if rules else "closed"

    @property
    def is_closed(self) -> bool:
        return self.standing == "closed"

    def may_form(self, addrs: Collection[str]) -> bool:
        self._offers = dict.fromkeys(addrs, 1)
        if self._window and not self.is_closed:
            self.standing = self._window.standing(self._offers)
            if self.standing == "expired":  # a service has no run to give up
                log.warning("%s A new window opens.", self._window.expiry(self._offers).cause)
                self._window, self.standing = Window(self._window.rules, clock.now), "waiting"
        return self.is_closed

    def start(self) -> None:
        if self._window is None or self.is_closed:
            raise refuse("no-window", "This pipeline waits for no word to start.", "See `fdl-deploy status`.")
        self._window.arm(self._offers)

    def describe(self) -> dict[str, Any]:
        """Its fields of /state.json, while it is open."""
        if self._window is None or self.is_closed:
            return {}
        return {**self._window.describe(self._offers), "phase": self.standing}
