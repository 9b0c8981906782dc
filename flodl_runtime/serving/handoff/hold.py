"""Decides whether new requests are held or answered, around a deploy or a restart."""

from __future__ import annotations

import asyncio
import contextlib
import time
from array import array
from typing import Any

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.port import HOLD_LIMIT, HoldMarker

from ...process import log
from ..pipelines import DRAIN_SECONDS, Pipeline, Pipelines
from ..scheduling.embedding import EmbeddingRequest
from ..scheduling.jobs import GenerationJob
from .peer import Peer
from .pending import PendingConnections

POLL = 0.1
_NOTICE = 2.0  # for the other controller to notice a drain, and hold its clients' requests itself


class RequestHold:
    """Whether new requests are held: while a deploy drains, and after a restart until a token has passed.

    A standby controller holds them while the active one does, or is silent.
    """

    def __init__(self, pipelines: Pipelines, pending: PendingConnections, peer: Peer) -> None:
        self.pending, self.peer = pending, peer
        self._pipelines = pipelines
        self._marker = HoldMarker(pipelines.config.state_dir)
        self._unverified = self._marker.is_valid
        self._fault: Finding | None = None
        self._drain_from = self._drain_until = 0.0
        self._leaving = False

    @property
    def holds(self) -> bool:
        return self._leaving or (not self.peer.takes_requests if self.peer.leads else self.holds_itself)

    @property
    def holds_itself(self) -> bool:
        return self._unverified or time.monotonic() < self._drain_until

    @property
    def has_just_begun(self) -> bool:
        return time.monotonic() - self._drain_from < _NOTICE and not self._leaving

    def drain(self) -> None:
        """Hold new requests from now on. It lapses, in case its deploy dies."""
        if not self.holds_itself:
            self._drain_from = time.monotonic()
        self._drain_until = time.monotonic() + DRAIN_SECONDS

    def resume(self) -> None:
        self._drain_until = 0.0

    def leave(self) -> None:
        """As this process ends, hold requests, and note on disk that the next one is to hold them too."""
        self.drain()
        self._leaving = True
        if self._unverified or self.peer.leads or any(one.cluster.recovering for one in self._pipelines.all):
            self._marker.write()
        for member in self._pipelines.members if self._pipelines.held else ():
            member.send("restarting")

    def refusal(self) -> Refusal:
        cause = f"A deploy restarts the controller. A request is held for {HOLD_LIMIT:.0f} s, room allowing."
        if self.peer.leads and self.peer.is_silent:
            cause = "The active controller does not answer. This one waits for it, or for its stages."
        return refuse("draining", cause, "Try again shortly.")

    def describe(self) -> dict[str, Any] | None:
        fault = self._fault.to_json() if self._unverified and self._fault else None
        return {"requests": len(self.pending), "fault": fault} if self.holds else None

    async def hold_until_verified(self) -> None:
        """End the hold once a token has passed. Not during a deploy, which may yet restart the nodes."""
        while self._unverified and self._marker.is_valid and not (self.peer.leads and not self.holds):
            serving = [one for one in self._pipelines.all if one.cluster.serving and not self._pipelines.held]
            if serving and all([await self._passes_a_token(one) for one in serving]):
                for one in self._pipelines.all:  # the nodes of the others may be a moment behind
                    one.is_awaited = True
                log.info("A token has passed. Answering the %d request(s) that were held.", len(self.pending))
                break
            await asyncio.sleep(1.0 if self._fault else POLL)
        self._unverified = False
        self._marker.remove()

    async def _passes_a_token(self, pipeline: Pipeline) -> bool:
        job = GenerationJob([0], max_tokens=1, stop_tokens=(), temperature=0.0, top_p=1.0, top_k=0, seed=0)
        job.pinned = True
        try:
            if pipeline.codec.embedding:
                await pipeline.scheduler.embed(EmbeddingRequest([array("i", job.prompt)], pinned=True))
            else:
                async with contextlib.aclosing(pipeline.scheduler.generate(job)) as tokens:
                    await anext(tokens)
        except Refusal as refusal:
            self._fault = refusal.findings[0]
            return False
        return True
