"""Chooses which of a cluster's two controllers a stage dials.

A stage is connected to one at a time, so two never drive it. All stages come to the same one by comparing
the controllers' standings, for which the controllers need not reach each other.
"""

from __future__ import annotations

import math
import time

from websockets.sync.client import ClientConnection

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Refusal

from ..links.credentials import host_credentials
from ..links.standing import Poller
from ..process import log, spawn
from .config import StageConfig

COMPARE_EVERY = 1.0
CONFIRM_AFTER = 0.7  # a controller that has just woken still counts the stages that have left it
FIRST_WAIT = 15.0  # for the first controller, when the whole cluster starts
RESTART_WAIT = 30.0  # for one that a deploy restarts
AFTER_REFUSAL = 5.0  # before a stage moves again to a controller that has refused it
STRANDED_AFTER = 10.0  # stages that stay this long with the outranked controller cannot reach the other


class Controllers:
    """Keeps the choice of controller. Where the cluster has only one, that is always `current`."""

    def __init__(self, config: StageConfig) -> None:
        self._config, self._at = config, 0
        self._places = [config.controller, *filter(None, [config.standby_controller])]
        context = host_credentials(config.token).client_context()
        self._pollers = [Poller(place, context) for place in self._places]
        self._connection: ClientConnection | None = None
        self._leaving = False  # the other is dialled next, without a comparison
        self._first_until, self._restart_until = time.monotonic() + FIRST_WAIT, 0.0
        self._refusals: dict[int, float] = {}  # since when each has refused, until either admits
        self._refused_at = -math.inf
        self._stuck_from = math.inf  # since when its controller cannot serve, while the other has stages
        if config.standby_controller:
            spawn("controllers", self._keep_comparing)

    @property
    def current(self) -> tuple[str, int]:
        return self._places[self._at]

    def choose(self) -> tuple[str, int]:
        """The controller to dial now."""
        if self._places[1:] and (self._leaving or self._prefers_other()):
            self._at = 1 - self._at
        self._leaving = False
        return self.current

    def admitted(self, connection: ClientConnection) -> None:
        self._connection, self._first_until, self._restart_until = connection, 0.0, 0.0
        self._refusals.clear()
        self._stuck_from = math.inf

    def expect_restart(self) -> None:
        self._restart_until = time.monotonic() + RESTART_WAIT

    def lost(self, error: Exception) -> bool:
        """A connection has ended or failed. Returns whether to dial again at once."""
        was_admitted, self._connection = self._connection is not None, None
        if not (was_admitted and self._places[1:]):
            return False
        self._leaving |= isinstance(error, TimeoutError) and time.monotonic() > self._restart_until
        return True

    def refused(self, refusal: Refusal) -> None:
        """Raise it, unless the other controller may yet admit this stage: a deploy restarts each in turn."""
        if self._connection:  # it was admitted, so the fault is the stage's own
            raise refusal
        self._refused_at = time.monotonic()
        if is_new := self._at not in self._refusals:
            self._refusals[self._at] = self._refused_at
        waited = self._refused_at - self._refusals[self._at]
        if len(self._refusals) == len(self._places) or waited > self._config.stall_timeout:
            raise refusal
        if is_new:
            log.warning("Refused at %s: %s", join_address(*self.current), refusal.findings[0].cause)
        self._leaving = True

    def _prefers_other(self) -> bool:
        own, other = self._pollers[self._at].standing(), self._pollers[1 - self._at].standing()
        if own:
            return other is not None and other.claim > own.claim
        now = time.monotonic()
        if now < self._restart_until:
            return False
        return now > self._first_until or (other is not None and not other.is_idle)

    def _should_move(self, at: int) -> bool:
        """To the controller of higher rank, or to the other's stages if this one is stuck without them."""
        other = self._pollers[1 - at].standing()
        own = self._pollers[at].standing() if other and not other.is_idle else None
        now = time.monotonic()
        self._stuck_from = min(self._stuck_from, now) if own and own.is_stuck and not own.held else math.inf
        return bool(own and other and other.rank > own.rank) or now - self._stuck_from > STRANDED_AFTER

    def _keep_comparing(self) -> None:
        while True:
            time.sleep(COMPARE_EVERY)
            connection, at = self._connection, self._at
            if connection is None or time.monotonic() - self._refused_at < AFTER_REFUSAL:
                continue
            if not self._should_move(at):
                continue
            time.sleep(CONFIRM_AFTER)
            if self._should_move(at) and connection is self._connection:
                log.info("Moving to the other controller, at %s.", join_address(*self._places[1 - at]))
                self._leaving = True
                connection.close()
