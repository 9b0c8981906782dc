"""A training host's service: it prepares the job, dials the controller and follows its orders."""

from __future__ import annotations

import contextlib
import os
import queue
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from websockets.sync.client import ClientConnection

from flodl_modules.module_utils.agent.health import FAILURES, faults_of
from flodl_modules.module_utils.agent.job import Job, drop_pin, prepare_job
from flodl_modules.module_utils.agent.offer import current_token, node_identity
from flodl_modules.module_utils.agent.ranks import Orders
from flodl_modules.module_utils.agent.recipe import Place, Recipe
from flodl_modules.module_utils.agent.route import advertised
from flodl_modules.module_utils.agent.tunnel import way_to_launcher
from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.commands import backoff
from flodl_modules.module_utils.base.driver_hold import driver_holds
from flodl_modules.module_utils.base.files import digest, remove, write_json
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.gpu_faults import read_faults, record_faults
from flodl_modules.module_utils.base.isolate import as_refusal
from flodl_modules.module_utils.base.layout import FORMAT, UNREADABLE, Layout, optional, read_stored
from flodl_modules.module_utils.base.owned import clear
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_modules.module_utils.install.release import JOIN, active_name
from flodl_modules.module_utils.script.record import ScriptStore
from flodl_modules.module_utils.versions.good import pending
from flodl_modules.module_utils.versions.pin import Pin

from ..links.connect import BROKEN, connect
from ..process import before_stop, log, run_process, spawn
from ..protocol import MAX_GPU_FAULTS, SILENCE_LIMIT, VERSION, Message, decode, encode, printable
from ..settings import Settings
from .intake import Intake
from .messages import MAX_FILES
from .rank_runner import RankRunner
from .reporter import Reporter

POLL = 0.1
LOOK_AGAIN = 1.0  # for what a deploy has left pending
FILES_AT_ONCE = 25  # so that a message stays under its limit, whatever the names
BACKOFF = (0.5, 1, 2, 2, 3, 3, 5, 5, 10)
WHILE_RUNNING = 2.0  # the longest pause then, as the controller will not hold its place for long


class HostService:
    """Keeps a host connected to its controller, and runs its ranks when told to."""

    def __init__(self, settings: Settings) -> None:
        self._cluster, self._release = settings.text("cluster"), settings.text("release")
        self._layout = Layout(settings.path("root"))
        self._recipe = Recipe(**settings.section("recipe").values)
        self._script = settings.text("script")
        self._identity, self._instance = node_identity(self._layout), new_nonce()
        self._intake = Intake(self._layout, self._script, self._recipe.stall_timeout)
        self._reporter = Reporter(self._layout, settings.optional_text("origin") or "", self._intake)
        self._runner = RankRunner(
            self._layout, self._recipe, self._reporter, settings.duration("stop_timeout")
        )
        self._job: Job | None = None
        self._pin: Pin | None = None
        self._unable: Refusal | None = None  # why it cannot offer the version of its pin
        self._progress: dict[str, Any] = {"format": FORMAT, "pid": os.getpid(), "attempt": 0, "fault": None}
        self._failures, self._failing_since = 0, 0.0
        self._health = self._layout.service_file(JOIN, "health")

    def serve(self) -> None:
        before_stop(self._runner.shut_down)
        self._drop_predecessor()
        while True:
            remove(self._layout.service_file(JOIN, "wake"))
            try:
                self._run_connection()
            except (Refusal, OSError) as error:
                fault = as_refusal(error)
                if fault.to_json() != self._progress["fault"]:
                    log.warning("%s", fault)
                self._runner.cancel_ready()
                self._failing_since = self._failing_since if self._failures else time.monotonic()
                self._publish(
                    admitted=False,
                    fault=fault.to_json(),
                    attempt=self._progress["attempt"] + 1,
                    failing_for=time.monotonic() - self._failing_since,
                )
                self._back_off()

    def _drop_predecessor(self) -> None:
        """Remove the release that a deploy had kept for a job, if a reboot has since ended that job."""
        last = self._layout.progress(JOIN)
        in_use = {self._release, active_name(self._layout)}
        if last.get("phase") == "training" and last.get("release", self._release) not in in_use:
            clear(self._layout.releases / last["release"], self._layout.saved)

    def _run_connection(self) -> None:
        """One connection, until it breaks or this host has something else to offer."""
        self._hand_over_if_due()
        if not self._runner.is_running:
            self._prepare()
        try:
            with _dial(self._current_route(), self._layout, self._hello()) as link:
                self._list_files(link)
                log.info("Admitted as %s.", self._recipe.host)
                self._exchange_messages(link)
        except Refusal as refusal:
            raise self._unable or refusal from None

    def _list_files(self, link: ControllerLink) -> None:
        listing = list(self._listing().items())
        for start in range(0, len(listing), FILES_AT_ONCE):
            link.send("files", files=dict(listing[start : start + FILES_AT_ONCE]))
        if listing:
            answer = link.receive(self._recipe.stall_timeout)
            if answer is None:
                raise refuse("controller-unreachable", "The controller has not answered.", "See its log.")
            if answer["type"] == "refused":
                raise Refusal.from_json(answer["refusal"])

    def _exchange_messages(self, link: ControllerLink) -> None:
        self._failures, told, look_at, warned = 0, None, 0.0, False
        self._reporter.connect(link.address)
        try:
            self._tell_health(link)
            while True:
                self._runner.poll()
                self._reporter.tell(link.send)
                if self._runner.is_shutting_down and not warned:  # before any report that they have ended
                    warned = True
                    link.send("stopping")
                if self._runner.report != told:
                    told = self._runner.report
                    self._publish(admitted=True, fault=None)
                    link.send("report", **asdict(told))
                if time.monotonic() > look_at:
                    look_at = time.monotonic() + LOOK_AGAIN
                    link.send("pending", what=pending(self._layout), copy_fault=self._runner.copy_fault[:500])
                    self._tell_health(link)
                    if self._layout.progress(JOIN) == UNREADABLE:
                        self._publish()
                if self._is_stale() or not self._handle(link, link.receive(POLL)):
                    link.send("leave", why="it takes up a new deploy or script", returns=True)
                    return
        except (Refusal, OSError) as error:
            self._tell_health(link)
            link.send("leave", why=as_refusal(error).findings[0].cause, returns=False)
            raise
        finally:
            self._runner.cancel_ready()

    def _tell_health(self, link: ControllerLink) -> None:
        faults = driver_holds() or read_faults(self._health)
        link.send("health", faults=[fault.to_json() for fault in faults[:MAX_GPU_FAULTS]])

    def _current_route(self) -> Recipe:
        """The recipe, with the active release's controller: a deploy may move that during a job."""
        route = optional(controller_host=str, controller_port=int, ssh=({"target": str}, None))
        stored = read_stored(self._layout.current / f"{JOIN}.json", {"recipe": route}, any_format=True)
        active = stored["recipe"] if stored else {}
        return replace(self._recipe, **{key: active[key] for key in route if key in active})

    def _prepare(self) -> None:
        """Prepare the job. A host that cannot offer its run's version still dials, to hear when that ends."""
        self._pin, self._job, self._unable = Pin.read(self._layout), None, None
        kept = self._pin if self._pin and not self._pin.ended else None
        try:
            self._job = prepare_job(self._layout, self._release, self._recipe, kept)
        except (Refusal, OSError) as error:
            if failures := [one for one in as_refusal(error).findings if one.code in FAILURES]:
                record_faults(self._health, failures)
            if kept is None:
                raise
            self._unable = as_refusal(error)
        else:  # a card may have ended the last cohort, and the agent's next look would be too late
            record_faults(self._health, faults_of(self._job.offer.gpus))

    def _listing(self) -> dict[str, str]:
        listing = self._job.listing if self._job and self._recipe.sig_probe else {}
        return {printable(name, 200): listing[name] for name in list(listing)[:MAX_FILES]}

    def _terms(self) -> Message:
        """The part of a hello that says what this host would run."""
        job = self._job
        gpus = job.offer.gpus if job else []
        return {
            "signature": job.signature if job and self._recipe.sig_probe else "",
            "files": len(self._listing()),
            "edition": digest(asdict(job.version)) if job else "",
            "shared": job.version.shared if job else "",
            "unable": printable(self._unable.findings[0].cause, 400) if self._unable else "",
            "build": job.offer.build if job else "",
            "devices": [gpu.index for gpu in gpus],
            "gpus": [f"{gpu.name[:40]} ({gpu.vram_mb >> 10}GB, {gpu.arch})" for gpu in gpus[:64]],
        }

    def _hello(self) -> Message:
        runner, pin = self._runner, self._pin
        return {
            **self._terms(),
            "version": VERSION,
            "cluster": self._cluster,
            "host": self._recipe.host,
            "identity": self._identity,
            "instance": self._instance,
            "release": self._release,
            "run": pin.run if pin else "",
            "request": self._intake.request,
            "ends": bool(pin and pin.ended),
            "checkpoints": (self._job and self._job.offer.checkpoint_id) or "",
            "ip": runner.report.ip if runner.is_running else advertised(self._recipe, (), os.environ).ip,
        }

    def _handle(self, link: ControllerLink, message: Message | None) -> bool:
        """Follow an order. False if this host's offer has changed, so that it must dial again."""
        if message is None:
            return True
        kind, runner = message["type"], self._runner
        if kind in ("form", "look", "unpin") and not runner.is_running:
            if kind == "unpin":
                drop_pin(self._layout)
            offered = self._terms(), self._listing()
            self._prepare()
            if kind == "form" and (faults := read_faults(self._health)):
                raise Refusal(faults)
            if self._job is None or offered != (self._terms(), self._listing()):
                return False
            if kind == "form":
                runner.get_ready(message["forming"], self._job, message["peers"])
                self._publish()
                if holds := driver_holds():  # only now would that deploy see the job
                    raise Refusal(holds)
            elif kind == "unpin":
                self._publish()
                link.send("unpinned")
        elif kind == "take":
            self._intake.take(message["request"])
            return False
        elif kind == "pin" and self._job:
            self._pin = self._job.pin(message["run"])
        elif kind == "start":
            runner.start(message["forming"], Orders(**message["orders"]), message["run"], message["copies"])
        elif kind == "stop":
            runner.stop(message["forming"], save=message["save"])
        else:
            self._reporter.handle(message, link.send, self._job)
        return True

    def _is_stale(self) -> bool:
        if self._runner.report.stage in ("ready", "running"):
            return False
        if self._pin or self._job is None:
            return self._is_superseded()
        return self._is_superseded() or ScriptStore(self._layout).read(self._script) != self._job.recorded

    def _is_superseded(self) -> bool:
        return active_name(self._layout) != self._release and not self._runner.is_running

    def _hand_over_if_due(self) -> None:
        if self._is_superseded():
            os._exit(0)  # the supervisor goes on with the active release

    def _back_off(self) -> None:
        """Pause before dialling again, with jitter so that hosts are not in step. A deploy ends it."""
        pauses = [min(one, WHILE_RUNNING) for one in BACKOFF] if self._runner.is_running else BACKOFF
        resume = time.monotonic() + backoff(pauses, self._failures)
        self._failures += 1
        while time.monotonic() < resume and not self._layout.service_file(JOIN, "wake").exists():
            self._runner.poll()
            self._hand_over_if_due()
            time.sleep(POLL)

    def _publish(self, **news: Any) -> None:
        """Write the progress file, from which a deploy learns whether this trains, and what it uses."""
        job, busy = self._job, self._runner.report.stage in ("ready", "running")
        self._progress.update(
            news,
            release=self._release,
            phase="training" if busy else "waiting",
            script=job and job.recorded.script.signature,
            uses=[job.version.script["tree"], *job.version.environments.values()] if job else [],
        )
        with contextlib.suppress(OSError):
            write_json(self._layout.service_file(JOIN, "progress"), self._progress)


class ControllerLink:
    """A connection to the controller. A thread answers pings, whatever the host is busy with."""

    def __init__(self, connection: ClientConnection, place: str, address: tuple[str, int]) -> None:
        self._connection, self._place = connection, place
        self.address = address  # at which this host reaches it, perhaps a tunnel's near end
        self._inbox: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()
        spawn("link", self._listen)

    def send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(*BROKEN):  # `receive` will say so
            self._connection.send(encode(kind, **fields))

    def receive(self, timeout: float) -> Message | None:
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(message, Exception):
            raise _unreachable(self._place, message)
        return message

    def _listen(self) -> None:
        try:
            while True:
                message = decode(self._connection.recv(2 * SILENCE_LIMIT))
                if message["type"] == "ping":
                    self.send("pong")
                else:
                    self._inbox.put(message)
        except BROKEN as error:
            self._inbox.put(error)


@contextlib.contextmanager
def _dial(recipe: Recipe, layout: Layout, node: Message) -> Iterator[ControllerLink]:
    far, token = join_address(recipe.controller_host, recipe.controller_port), current_token(layout)
    with way_to_launcher(recipe, Place.of(layout)) as address, contextlib.ExitStack() as held:
        try:
            connection = held.enter_context(connect(address, token, node))
        except BROKEN as error:
            raise _unreachable(far, error) from None
        yield ControllerLink(connection, far, address)


def _unreachable(place: str, error: Exception) -> Refusal:
    why = "it is silent" if isinstance(error, TimeoutError) else getattr(error, "strerror", None)
    cause = f"No controller answers at {place}: {why or 'the connection closed'}."
    return refuse(
        "controller-unreachable", cause, "Deploy the controller's host, and open that port to this one."
    )


if __name__ == "__main__":
    run_process("agent", lambda settings: HostService(settings).serve())
