"""A training host's service: prepare, dial, do what the controller says, and dial again."""

from __future__ import annotations

import contextlib
import os
import random
import time
from dataclasses import asdict, replace
from typing import Any

from flodl_modules.module_utils.agent.identity import current_token, node_identity
from flodl_modules.module_utils.agent.offer import Offer, prepare_offer
from flodl_modules.module_utils.agent.ranks import Orders
from flodl_modules.module_utils.agent.recipe import Place, Recipe
from flodl_modules.module_utils.agent.route import advertised
from flodl_modules.module_utils.files import read_json, remove, write_json
from flodl_modules.module_utils.findings import Refusal
from flodl_modules.module_utils.good import pending
from flodl_modules.module_utils.isolate import as_refusal
from flodl_modules.module_utils.layout import FORMAT, Layout
from flodl_modules.module_utils.owned import clear
from flodl_modules.module_utils.proof import new_nonce
from flodl_modules.module_utils.release import JOIN, active_name
from flodl_modules.module_utils.script.record import Shelf

from ..process import log, run_process
from ..protocol import VERSION, Message
from ..settings import Settings
from .duty import Duty
from .link import linked

POLL = 0.1
LOOK_AGAIN = 1.0  # for what a deploy has left pending
BACKOFF = (0.5, 1, 2, 2, 3, 3, 5, 5, 10)
WHILE_RUNNING = 2.0  # the longest pause then, as the controller will not hold its place for long


class Host:
    def __init__(self, settings: Settings) -> None:
        self._cluster, self._release = settings.text("cluster"), settings.text("release")
        self._layout = Layout(settings.path("root"))
        self._recipe = Recipe(**settings.section("recipe").values)
        self._script, self._checkpoints = settings.text("script"), settings.optional_text("checkpoint_path")
        self._identity, self._instance = node_identity(self._layout), new_nonce()
        self._duty = Duty(self._layout, self._recipe)
        self._offer: Offer | None = None
        self._news: dict[str, Any] = {"format": FORMAT, "pid": os.getpid(), "attempt": 0, "fault": None}
        self._streak, self._failing_since = 0, 0.0

    def serve(self) -> None:
        self._drop_predecessor()
        while True:
            remove(self._layout.service_file(JOIN, "wake"))
            try:
                self._attend()
            except (Refusal, OSError) as error:
                fault = as_refusal(error)
                if fault.to_json() != self._news["fault"]:
                    log.warning("%s", fault)
                self._duty.stand_down()
                self._failing_since = self._failing_since if self._streak else time.monotonic()
                self._publish(
                    admitted=False,
                    fault=fault.to_json(),
                    attempt=self._news["attempt"] + 1,
                    failing_for=time.monotonic() - self._failing_since,
                )
                self._rest()

    def _drop_predecessor(self) -> None:
        """A deploy left that release only for its job, which a reboot has ended instead of a hand-over."""
        last = read_json(self._layout.service_file(JOIN, "progress")) or {}
        in_use = {self._release, active_name(self._layout)}
        if last.get("phase") == "training" and last.get("release", self._release) not in in_use:
            clear(self._layout.releases / last["release"], self._layout.saved)

    def _attend(self) -> None:
        """One connection, until it breaks or this host has something else to offer."""
        self._hand_over_if_due()
        if self._offer is None or not self._duty.is_running:
            self._offer = self._prepare()
        hello, token = self._hello(self._offer), current_token(self._layout)
        with linked(self._way(), Place.of(self._layout), token, hello) as link:
            log.info("Admitted as %s.", self._recipe.host)
            self._streak, told, look_at = 0, None, 0.0
            try:
                while True:
                    self._duty.poll()
                    if self._duty.report != told:
                        told = self._duty.report
                        self._publish(admitted=True, fault=None)
                        link.send("report", **asdict(told))
                    if time.monotonic() > look_at:
                        look_at = time.monotonic() + LOOK_AGAIN
                        link.send("pending", what=pending(self._layout))
                    if self._is_stale(self._offer) or not self._obey(link.receive(POLL)):
                        link.send("leave", why="it takes up a new deploy or script", returns=True)
                        return
            except (Refusal, OSError) as error:
                link.send("leave", why=as_refusal(error).findings[0].cause, returns=False)
                raise
            finally:
                self._duty.stand_down()

    def _way(self) -> Recipe:
        """A deploy may have moved the controller while this agent finishes a job on an older release."""
        active = (read_json(self._layout.current / f"{JOIN}.json") or {}).get("recipe", {})
        keys = active.keys() & {"controller_host", "controller_port", "ssh"}
        return replace(self._recipe, **{key: active[key] for key in keys})

    def _prepare(self) -> Offer:
        offer = prepare_offer(self._layout, self._recipe, self._script, self._checkpoints)
        offer.lay_out()
        return offer

    def _hello(self, offer: Offer) -> Message:
        return {
            "version": VERSION,
            "cluster": self._cluster,
            "host": self._recipe.host,
            "identity": self._identity,
            "instance": self._instance,
            "release": self._release,
            "signature": offer.signature if self._recipe.sig_probe else "",
            "checkpoints": offer.checkpoint_id or "",
            "build": offer.build,
            "ip": self._duty.report.ip
            if self._duty.is_running
            else advertised(self._recipe, (), os.environ).ip,
            "devices": [gpu.index for gpu in offer.gpus],
            "gpus": [f"{gpu.name[:40]} ({gpu.vram_mb >> 10}GB, {gpu.arch})" for gpu in offer.gpus[:64]],
        }

    def _obey(self, message: Message | None) -> bool:
        """False where the hello no longer holds."""
        kind, duty = message and message["type"], self._duty
        if message and kind == "form" and not duty.is_running:
            offered, self._offer = self._offer, self._prepare()
            if _terms(offered) != _terms(self._offer):
                return False
            duty.get_ready(message["forming"], self._offer, message["peers"])
        elif message and kind == "start":
            duty.start(message["forming"], Orders(**message["orders"]))
        elif message and kind == "stop":
            duty.stop(message["forming"])
        return True

    def _is_stale(self, offer: Offer) -> bool:
        if self._duty.report.stage in ("ready", "running"):
            return False
        return self._is_superseded() or Shelf(self._layout).read(self._script) != offer.record

    def _is_superseded(self) -> bool:
        return active_name(self._layout) != self._release and not self._duty.is_running

    def _hand_over_if_due(self) -> None:
        if self._is_superseded():
            os._exit(0)  # the supervisor goes on with the active release

    def _rest(self) -> None:
        """Jittered, so that a fleet does not dial in step. A deploy cuts it short."""
        pause = BACKOFF[min(self._streak, len(BACKOFF) - 1)]
        self._streak += 1
        pause = min(pause, WHILE_RUNNING) if self._duty.is_running else pause
        resume = time.monotonic() + pause * random.uniform(0.8, 1.0)
        while time.monotonic() < resume and not self._layout.service_file(JOIN, "wake").exists():
            self._duty.poll()
            self._hand_over_if_due()
            time.sleep(POLL)

    def _publish(self, **news: Any) -> None:
        """For a deploy, which restarts no agent that trains, and removes nothing that it uses."""
        offer, busy = self._offer, self._duty.report.stage in ("ready", "running")
        self._news.update(
            news,
            release=self._release,
            phase="training" if busy else "waiting",
            script=offer and offer.record.script.signature,
            uses=[offer.record.script.tree, offer.record.environments[offer.build]] if offer else [],
        )
        with contextlib.suppress(OSError):
            write_json(self._layout.service_file(JOIN, "progress"), self._news)


def _terms(offer: Offer | None) -> object:
    return offer and (offer.signature, offer.build, [gpu.index for gpu in offer.gpus])


if __name__ == "__main__":
    run_process("cohort.host", lambda settings: Host(settings).serve())
