"""Runs a host's ranks in one cohort after another, whether or not the controller is connected."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from flodl_modules.module_utils.agent.job import Job
from flodl_modules.module_utils.agent.ranks import Orders, Ranks
from flodl_modules.module_utils.agent.recipe import Recipe
from flodl_modules.module_utils.agent.route import Route, advertised
from flodl_modules.module_utils.base.address import family_of
from flodl_modules.module_utils.base.files import write_json
from flodl_modules.module_utils.base.layout import FORMAT, Layout, read_stored

from ..process import log
from ..protocol import Message
from .copies.copier import Copier, is_needed
from .messages import Report
from .processes import handles_sigterm, sample
from .reporter import Reporter

RECORD_WAIT = 8.0  # for the checkpoint folder to take note of how the ranks have ended
LAST_WORDS = 0.3  # for the controller to hear of a shutdown, and of the ranks' last lines


@dataclass
class _Epoch:
    """A host's part in a cohort: checkpoints are restored, the ranks run, their last files are copied."""

    launch: Callable[[], Ranks] | None  # until the ranks have started
    say: Callable[[str], None]
    copier: Copier | None = None
    ranks: Ranks | None = None
    outcome: Report | None = None  # once they have ended
    is_stopped: bool = False
    is_signalled: bool = False
    saves: bool = False  # every rank handles that signal
    deadline: float = math.inf


class RankRunner:
    """Starts and stops this host's ranks, and keeps the report on them."""

    def __init__(self, layout: Layout, recipe: Recipe, reporter: Reporter, stop_timeout: float) -> None:
        self._recipe, self._reporter, self._stop_timeout = recipe, reporter, stop_timeout
        self._file = layout.state / "outcome.json"  # so that a finish is heard of, even after a reboot
        stored = read_stored(self._file, Report.from_json)
        self.report = Report.from_json(stored) if stored else Report()
        self.is_shutting_down = False
        self._ready: tuple[Job, Route, socket.socket, socket.socket] | None = None
        self._epoch: _Epoch | None = None

    @property
    def is_running(self) -> bool:
        return self._epoch is not None

    @property
    def copy_fault(self) -> str:
        """Why the checkpoints of ranks that run are not being copied. Empty if they are, or need not be."""
        epoch = self._epoch
        return epoch.copier.why_not_copying if epoch and epoch.ranks and epoch.copier else ""

    def get_ready(self, forming: str, job: Job, peers: list[str]) -> None:
        self.cancel_ready()
        route = advertised(self._recipe, peers, os.environ)
        store, copies = socket.socket(family_of(route.ip)), socket.socket(family_of(route.ip))
        self._ready = job, route, store, copies
        store.bind((route.ip, 0))
        copies.bind((route.ip, 0))
        copies.listen(1024)
        self.report = Report(
            *("ready", forming, route.ip, store.getsockname()[1], job.offer.checkpoint_id or ""),
            copies_port=copies.getsockname()[1],
        )

    def cancel_ready(self) -> None:
        if self._ready:
            for port in self._ready[2:]:
                port.close()
            self._ready, self.report = None, Report()

    def start(self, forming: str, orders: Orders, run: str, copies: Message | None) -> None:
        """`copies` is for a cohort whose hosts share no checkpoint folder."""
        if self._ready is None or self.report.forming != forming:
            return
        job, route, store, listener = self._ready
        self._ready = None
        where = orders.epoch, orders.place + 1, orders.hosts, *vars(route).values()
        log.info("Epoch %d: host %d of %d, on %s (%s).", *where)
        recipe, offer, sink = self._recipe, job.offer, self._reporter.begin(run, job)

        def launch() -> Ranks:
            store.close()
            # torchrun would kill its ranks 30 s after a signal. Before torch 2.12 it does so anyway.
            patient = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(self._stop_timeout)), **job.environ}
            own = replace(job, environ=patient)
            return Ranks(own, route, orders, name=recipe.host, stall=recipe.stall_timeout, sink=sink)

        def say(text: str) -> None:
            log.info("%s", text)
            sink(None, text.splitlines())

        epoch, folder = _Epoch(launch, say), Path(offer.checkpoint_path or "")
        if copies and offer.checkpoint_id and is_needed(folder, copies):
            copies = {**copies, "run": run, "cohort": forming, "place": orders.place}
            epoch.copier = Copier(folder, offer.checkpoint_id, listener, copies, recipe.stall_timeout, say)
        else:
            listener.close()
        self._epoch, self.report = epoch, Report("running", forming, route.ip)
        self.poll()

    def stop(self, forming: str, *, save: bool = False) -> None:
        """`save`: the ranks get SIGTERM and time to end, as does the copy of what they have saved."""
        if self.report.forming != forming:
            return
        self.cancel_ready()
        if (epoch := self._epoch) and not (save and epoch.is_stopped):
            epoch.is_stopped, epoch.deadline = True, time.monotonic() + self._stop_timeout * save
            if save and epoch.ranks and epoch.ranks.status is None:
                ranks = sample(epoch.ranks.pid, epoch.ranks.hook).ranks
                epoch.saves = bool(ranks) and all(handles_sigterm(rank.pid) for rank in ranks)
                epoch.say(f"A planned stop: the script gets SIGTERM, and {self._stop_timeout:g} s to end.")
                epoch.ranks.ask_to_end()
                epoch.is_signalled = True
            self._advance(epoch)

    def shut_down(self) -> None:
        """For the thread that handles signals. It returns once `poll` has stopped the ranks."""
        self.is_shutting_down, deadline = self.is_running, time.monotonic() + self._stop_timeout + RECORD_WAIT
        while self.is_running and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(LAST_WORDS * self.is_shutting_down)

    def poll(self) -> None:
        if self.is_shutting_down:
            self.stop(self.report.forming, save=True)
        if self._epoch:
            self._advance(self._epoch)

    def _advance(self, epoch: _Epoch) -> None:
        copier = epoch.copier
        if epoch.launch:
            if epoch.is_stopped or (copier and copier.fault):
                fault = "" if epoch.is_stopped or not copier else copier.fault or ""
                self._end(epoch, replace(self.report, status=int(bool(fault)), stopped=not fault, log=fault))
            elif not copier or copier.is_restored:
                try:
                    epoch.ranks, epoch.launch = epoch.launch(), None
                except OSError:
                    self._end(epoch, Report())
                    raise
                self._reporter.watch(epoch.ranks)
            return
        if epoch.ranks and (epoch.ranks.status is not None or time.monotonic() >= epoch.deadline):
            self._close_ranks(epoch, epoch.ranks)
        if epoch.outcome and (not copier or copier.is_done or time.monotonic() >= epoch.deadline):
            self._end(epoch, epoch.outcome)

    def _close_ranks(self, epoch: _Epoch, ranks: Ranks) -> None:
        self._reporter.watch(None)
        status, tail = ranks.status, ranks.close()
        # A script that has saved on a signal may well exit with 0, and is not finished.
        stopped = status is None or epoch.is_signalled
        log.info("The ranks %s.", "were stopped" if stopped else f"ended with status {status}")
        epoch.ranks = None
        epoch.outcome = replace(self.report, status=0 if stopped else status or 0, stopped=stopped, log=tail)
        self._store(epoch.outcome)
        if epoch.copier:
            cut_off = status is None or ranks.shows_failure
            clean = status == 0 or (epoch.saves and not cut_off)
            epoch.copier.end(clean=clean)
            limit = min(epoch.deadline, time.monotonic() + self._stop_timeout * clean)
            epoch.deadline = max(limit, time.monotonic() + RECORD_WAIT)

    def _end(self, epoch: _Epoch, outcome: Report) -> None:
        if epoch.copier:
            epoch.copier.close()
        self._epoch, self.report = None, replace(outcome, stage="ended") if outcome.forming else outcome

    def _store(self, outcome: Report) -> None:
        """Not for a shutdown: a controller that has not heard of it must find this host lost, not failed."""
        if not (self.is_shutting_down and outcome.stopped):
            with contextlib.suppress(OSError):
                write_json(self._file, {"format": FORMAT, **asdict(outcome), "stage": "ended"}, 0o600)
