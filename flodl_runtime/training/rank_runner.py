"""Runs a host's ranks in one cohort after another, whether or not the controller is connected."""

from __future__ import annotations

import contextlib
import os
import socket
from dataclasses import asdict, replace

from flodl_modules.module_utils.agent.job import Job
from flodl_modules.module_utils.agent.ranks import Orders, Ranks
from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.agent.route import Route, advertised
from flodl_modules.module_utils.base.address import family_of
from flodl_modules.module_utils.base.files import write_json
from flodl_modules.module_utils.base.layout import FORMAT, Layout, read_stored

from ..process import log
from .messages import Report
from .reporter import Reporter


class RankRunner:
    """Starts and stops this host's ranks, and keeps the report on them."""

    def __init__(self, layout: Layout, recipe: Recipe, reporter: Reporter) -> None:
        self._recipe, self._reporter = recipe, reporter
        self._file = layout.state / "outcome.json"  # so that a finish is heard of, even after a reboot
        stored = read_stored(self._file)
        self.report = Report.from_json(stored) if stored else Report()
        self._ready: tuple[Job, Route, socket.socket] | None = None
        self._ranks: Ranks | None = None

    @property
    def is_running(self) -> bool:
        return self._ranks is not None

    def get_ready(self, forming: str, job: Job, peers: list[str]) -> None:
        self.cancel_ready()
        route = advertised(self._recipe, peers, os.environ)
        port = socket.socket(family_of(route.ip))
        self._ready = job, route, port
        port.bind((route.ip, 0))
        self.report = Report("ready", forming, route.ip, port.getsockname()[1], job.offer.checkpoint_id or "")

    def cancel_ready(self) -> None:
        if self._ready:
            self._ready[2].close()
            self._ready, self.report = None, Report()

    def start(self, forming: str, orders: Orders, run: str) -> None:
        if self._ready is None or self.report.forming != forming:
            return
        job, route, _ = self._ready
        self.cancel_ready()
        log.info(
            "Epoch %d: host %d of %d, on %s (%s).",
            orders.epoch,
            orders.place + 1,
            orders.hosts,
            *vars(route).values(),
        )
        recipe, sink = self._recipe, self._reporter.begin(run, job)
        self._ranks = Ranks(job, route, orders, name=recipe.host, stall=recipe.stall_timeout, sink=sink)
        self._reporter.watch(self._ranks)
        self.report = Report("running", forming, route.ip)

    def stop(self, forming: str) -> None:
        if self.report.forming == forming:
            self.cancel_ready()
            if self._ranks:
                self._end(self._ranks)

    def poll(self) -> None:
        if self._ranks and self._ranks.status is not None:
            self._end(self._ranks)

    def _end(self, ranks: Ranks) -> None:
        self._reporter.watch(None)
        status, tail = ranks.status, ranks.close()
        log.info("The ranks %s.", "were stopped" if status is None else f"ended with status {status}")
        self._ranks = None
        self.report = replace(
            self.report, stage="ended", status=status or 0, stopped=status is None, log=tail
        )
        with contextlib.suppress(OSError):
            write_json(self._file, {"format": FORMAT, **asdict(self.report)}, 0o600)
