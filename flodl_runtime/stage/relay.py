"""One epoch on one stage: form the links, then receive, compute and pass on each step in order."""

from __future__ import annotations

import base64
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flodl_modules.module_utils.base.findings import refuse

from ..process import log, spawn
from ..protocol import LINK_TIMEOUT, VECTOR_BYTES, MaskTable, Message, Score, Step, encode
from .compute import Cores
from .engine import Engine
from .links import Link, LinkDown, LinkSettings, Rendezvous

_SHORTEST_STALL = 10.0


class _Abandoned(Exception):
    """The epoch ended before the compute thread came to it, or while that waited for masks."""


class Relay:
    """Runs one epoch. Its threads may be computing or dialling when that ends, so nobody waits for them."""

    def __init__(
        self,
        engine: Engine,
        rendezvous: Rendezvous,
        form: Message,
        tell: Callable[[str], None],
    ) -> None:
        self.awaits: list[int] | None = None
        self._engine = engine
        self._started = False
        self._began: float | None = None  # the step that is being computed
        self._rendezvous = rendezvous
        self._form = form
        self._tell = tell
        self._links: dict[str, Link] = {}
        self._steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        self._masks: queue.SimpleQueue[list[bytes | None] | None] = queue.SimpleQueue()
        self._mask_table = MaskTable()
        self._abandoned = threading.Event()
        spawn(f"epoch-{form['epoch']}", self._run)

    def submit(self, step: Step) -> None:
        self._steps.put(step)

    def abandon(self) -> None:
        self._abandoned.set()
        self._steps.put(None)
        self._masks.put(None)

    def submit_masks(self, entries: list[Any]) -> None:
        """Take the grammar masks for the next step that has masked runs."""
        self._masks.put(list(map(self._mask_table.unpack, entries)))

    def masks(self) -> Sequence[bytes | None]:
        if (masks := self._masks.get()) is None:
            raise _Abandoned
        return masks

    def report(self, scores: Sequence[Score]) -> None:
        self._report("scores", scores=scores)

    def _report(self, kind: str, **fields: object) -> None:
        if not self._abandoned.is_set():
            self._tell(encode(kind, epoch=self._form["epoch"], **fields))

    def _run(self) -> None:
        # Both at once, so that a link which cannot form is not blamed on its neighbour.
        sides = [side for side in ("upstream", "downstream") if self._form[side]]
        for thread in [spawn(side, self._link, side) for side in sides]:
            thread.join()
        try:
            if len(self._links) == len(sides) and not self._abandoned.is_set():
                log.info("Linked in epoch %d.", self._form["epoch"])
                self._report("formed")
                self._engine.thread.call(self._relay_all, self._watch)
        except LinkDown as error:
            self._report_down(error)
        except _Abandoned:
            pass
        finally:
            while self._links:
                self._links.popitem()[1].close()

    def _link(self, side: str) -> None:
        link = self._form[side]
        # Longer than every stage together may take over a step: the controller notices a stall first.
        patience = LINK_TIMEOUT + self._engine.config.stall_timeout * self._form["stages"]
        device = self._engine.ends[side == "downstream"]
        settings = LinkSettings(
            link["key"],
            patience,
            device,
            self._engine.config.trusted_network,
            self._abandoned,
            self._engine.state_type,
        )
        try:
            if side == "upstream":
                self._links[side] = self._rendezvous.accept(settings)
            else:
                self._links[side] = self._rendezvous.connect(link["ip"], link["port"], settings)
            self._report("linked", side=side)
        except LinkDown as error:
            self._report_down(error)

    def _report_down(self, error: LinkDown) -> None:
        if not self._abandoned.is_set():
            log.info("The link with %s is down: %s.", self._form[error.side]["addr"], error)
        self._report("unlinked", side=error.side, why=str(error))

    def _relay_all(self) -> None:
        """Run all steps, on the compute thread, as handing it each one would slow every token.

        So an abandoned epoch's step cannot write to a block that the next epoch has dealt out again.
        """
        self._started = True
        while (step := self._steps.get()) and not self._abandoned.is_set():
            self._relay(step)

    def _watch(self) -> None:
        config, began = self._engine.config, self._began
        patience = max(config.stall_timeout, _SHORTEST_STALL)
        if began and time.perf_counter() - began > patience:
            raise refuse(
                "stage-stalled",
                f"Stage {config.addr} has computed one step for over {patience:g} s.",
                "Check the host for swapping or a hung GPU. If it is only slow, raise deploy.stall_timeout.",
            )
        if self._abandoned.is_set() and not self._started:  # that thread may have been closed
            raise _Abandoned

    def _relay(self, step: Step) -> None:
        upstream = self._links.get("upstream")
        self.awaits = [self._form["epoch"], step.id]
        x = upstream.receive(step.count, self._engine.config.architecture.hidden) if upstream else None
        self.awaits = None
        if self._abandoned.is_set():
            return
        Cores.apply()
        began = self._began = time.perf_counter()
        result, more = self._engine.run(step, x, self), {}
        if step.order and isinstance(result, list) and result:
            more["guesses"] = self._engine.guess(step.order, result)
        seconds, self._began = round(time.perf_counter() - began, 6), None
        if isinstance(result, torch.Tensor):
            self._report("done", id=step.id, seconds=seconds)
            self._links["downstream"].send(result)
        elif isinstance(result, bytes):
            for start in range(0, len(result), VECTOR_BYTES):
                self._report("vectors", data=base64.b64encode(result[start : start + VECTOR_BYTES]).decode())
            self._report("done", id=step.id, seconds=seconds, tokens=[])
        else:
            self._report("done", id=step.id, seconds=seconds, tokens=result, **more)
