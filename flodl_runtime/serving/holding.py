"""Holding requests for the model across a restart of the controller.

A held request is not even parsed: its connection stays pending. So whichever controller is the next to
pass a token judges and answers it, be that the new release's or, after a rollback, the old one's.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Any

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.port import HOLD_LIMIT, Promise

from ..process import log
from .cluster import Cluster
from .pending_connections import PendingConnections
from .scheduler import Job, Scheduler

DRAIN_SECONDS = 20.0
POLL = 0.1


class Holding:
    def __init__(self, cluster: Cluster, scheduler: Scheduler, pending: PendingConnections) -> None:
        self.pending = pending
        self._cluster, self._scheduler = cluster, scheduler
        self._promise = Promise(cluster.config.state_dir)
        self._on_trial = self._promise.stands
        self._fault: Finding | None = None
        self._drain_until = 0.0

    @property
    def holds(self) -> bool:
        return self._on_trial or time.monotonic() < self._drain_until

    def drain(self) -> None:
        """Hold new requests from now on. It lapses, in case its deploy dies."""
        self._drain_until = time.monotonic() + DRAIN_SECONDS

    def resume(self) -> None:
        self._drain_until = 0.0

    def leave(self) -> None:
        """This process is about to end."""
        self.drain()
        if self._on_trial or self._cluster.recovering:
            self._promise.give()

    def refusal(self) -> Refusal:
        cause = f"A deploy restarts the controller. A request is held for {HOLD_LIMIT:.0f} s, room allowing."
        return refuse("draining", cause, "Try again shortly.")

    def describe(self) -> dict[str, Any] | None:
        fault = self._fault.to_json() if self._on_trial and self._fault else None
        return {"requests": len(self.pending), "fault": fault} if self.holds else None

    async def stand_trial(self) -> None:
        """While a deploy holds the layers, what has formed may be old nodes that it has yet to restart."""
        while self._on_trial and self._promise.stands:
            if self._cluster.serving and not self._cluster.placement.held and await self._passes_a_token():
                log.info("A token has passed. Answering the %d request(s) that were held.", len(self.pending))
                break
            await asyncio.sleep(1.0 if self._fault else POLL)
        self._on_trial = False
        self._promise.withdraw()

    async def _passes_a_token(self) -> bool:
        job = Job([0], max_tokens=1, stop_tokens=(), temperature=0.0, top_p=1.0, top_k=0, seed=0)
        try:
            async with contextlib.aclosing(self._scheduler.generate(job)) as tokens:
                await anext(tokens)
        except Refusal as refusal:
            self._fault = refusal.findings[0]
            return False
        return True
