"""A stage's process: it stays connected to the controller, and receives, computes and passes on each step."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import os
import queue
import resource
import sys
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection

from flodl_modules.module_utils.base.address import join_address, listen, own_address
from flodl_modules.module_utils.base.looks import numbers, read
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_modules.module_utils.system.hardware import memory

from ..links.connect import connect
from ..links.credentials import host_credentials
from ..process import log, spawn
from ..protocol import (
    LINK_TIMEOUT,
    LOADING_SILENCE_LIMIT,
    VERSION,
    Message,
    Offer,
    Step,
    Vitals,
    decode,
    encode,
    printable,
)
from ..settings import Settings
from .config import StageConfig
from .engine import Engine
from .links import Link, LinkDown, LinkListener, LinkSettings, Rendezvous
from .loader import LayerLoader

if TYPE_CHECKING:
    from .links import Rendezvous

REDIAL_AFTER = 0.5
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _M_ARENA_MAX = -3, -1, -8


class Relay:
    """Runs one epoch. Its threads may be computing or dialling when that ends, so nobody waits for them."""

    def __init__(
        self,
        engine: Engine,
        computing: threading.Lock,
        rendezvous: Rendezvous,
        form: Message,
        tell: Callable[[str], None],
    ) -> None:
        self.awaits: list[int] | None = None
        self._engine = engine
        self._computing = computing
        self._rendezvous = rendezvous
        self._form = form
        self._tell = tell
        self._links: dict[str, Link] = {}
        self._steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        self._abandoned = threading.Event()
        spawn(f"epoch-{form['epoch']}", self._run)

    def submit(self, step: Step) -> None:
        self._steps.put(step)

    def abandon(self) -> None:
        self._abandoned.set()
        self._steps.put(None)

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
                while (step := self._steps.get()) and not self._abandoned.is_set():
                    self._relay(step)
        except LinkDown as error:
            self._report_down(error)
        finally:
            while self._links:
                self._links.popitem()[1].close()

    def _link(self, side: str) -> None:
        link = self._form[side]
        # Longer than every stage together may take over a step: the controller notices a stall first.
        patience = LINK_TIMEOUT + self._engine.config.stall_timeout * self._form["stages"]
        device = self._engine.ends[side == "downstream"]
        settings = LinkSettings(
            link["key"], patience, device, self._engine.config.trusted_network, self._abandoned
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

    def _relay(self, step: Step) -> None:
        upstream = self._links.get("upstream")
        self.awaits = [self._form["epoch"], step.id]
        x = upstream.receive(step.count, self._engine.config.architecture.hidden) if upstream else None
        self.awaits = None
        with self._computing:
            if self._abandoned.is_set():
                return
            began = time.perf_counter()
            result = self._engine.run(step, x, self._abandoned)
        seconds = round(time.perf_counter() - began, 6)
        if isinstance(result, torch.Tensor):
            self._report("done", id=step.id, seconds=seconds)
            self._links["downstream"].send(result)
        else:
            self._report("done", id=step.id, seconds=seconds, tokens=result)


def introduce(config: StageConfig, ip: str) -> Message:
    """What the controller checks against its plan. `instance` tells this process from a twin."""
    return {
        "version": VERSION,
        "instance": new_nonce(),
        "cluster": config.cluster,
        "release": config.release,
        "addr": config.addr,
        "host": config.host,
        "ip": ip,
        "port": config.port,
        "signature": config.signature,
        "layers": list(config.layers or ()),
        "precision": config.precision.name,
        "device": config.device,
        "context": config.context,
        "max_requests": config.max_requests,
    }


def offer(config: StageConfig, holds: tuple[int, int] | None, units: Collection[str]) -> Offer:
    return Offer(
        holds=holds,
        units=frozenset(units),
        fetches=config.fetch_dir is not None,
        max_ram=config.max_ram,
        reserve=config.reserve,
        kv_cache=config.kv_cache,
        gpu_layers=0 if config.device == "cpu" else config.gpu_layers,
        gpu_build=sys.platform == "linux" and not importlib.metadata.version("torch").endswith("+cpu"),
    )


def main(settings: Settings) -> None:
    config = StageConfig.parse(settings)
    _tune_libraries(config.threads)
    Node(config).run()


class Node:
    def __init__(self, config: StageConfig) -> None:
        self._config = config
        self._ip = own_address(config.address, config.peers)
        self._credentials = host_credentials(config.token)
        self._listener = LinkListener(listen(self._ip, config.port), self._credentials.server_context())
        self._dialled = threading.Event()
        self._loader = LayerLoader(config)
        self._rendezvous: Rendezvous | None = None
        self._asked: tuple[ClientConnection, int] | None = None  # who gave the last order, and its number
        self._asking = threading.RLock()
        self._relay: Relay | None = None

    def run(self) -> None:
        config = self._config
        place, own = join_address(*config.controller), join_address(self._ip, config.port)
        log.info("Stage %s listens on %s and dials the controller at %s.", config.addr, own, place)
        spawn("load", self._load)
        node, trouble = introduce(config, self._ip), ""
        while True:
            try:
                with connect(config.controller, config.token, node) as connection:
                    log.info("Admitted by the controller at %s.", place)
                    trouble = ""
                    self._obey(connection)
            except (OSError, ValueError, EOFError, WebSocketException) as error:
                closed = isinstance(error, ConnectionClosed) and "the connection closed"
                why = closed or printable(getattr(error, "strerror", None) or error)
                if why != trouble:
                    log.info("No controller at %s (%s). Dialling again; loaded weights are kept.", place, why)
                trouble = why
            self._dialled.set()
            time.sleep(REDIAL_AFTER)

    def _load(self) -> None:
        self._dialled.wait()  # a refusal should not wait for torch
        self._loader.start_torch()
        from .links import Rendezvous

        self._rendezvous = Rendezvous(self._listener, self._credentials.client_context())
        self._loader.keep_loaded(self._announce)

    def _announce(self) -> None:
        with self._asking:
            if self._asked and (engine := self._loader.engine):
                connection, order = self._asked
                _tell(connection, encode("loaded", order=order, gpus=engine.gpus, kernel=engine.kernel))
                self._asked = None

    def _obey(self, connection: ClientConnection) -> None:
        loader, heartbeat = self._loader, self._config.heartbeat_timeout
        try:
            made = offer(self._config, loader.wanted, loader.readable_units())
            connection.send(encode("offer", offer=made.to_json(), vitals=self._vitals()))
            self._dialled.set()
            while True:
                limit = heartbeat if loader.engine else max(heartbeat, LOADING_SILENCE_LIMIT)
                self._handle(connection, decode(connection.recv(limit)))
        finally:
            self._halt()

    def _handle(self, connection: ClientConnection, message: Message) -> None:
        kind, engine = message["type"], self._loader.engine
        if kind == "step" and self._relay:
            self._relay.submit(Step.from_json(message["step"]))
        elif kind == "ping":
            connection.send(encode("pong", vitals=self._vitals()))
        elif kind == "halt":
            self._halt()
        elif kind == "assign":
            self._halt()
            with self._asking:
                self._loader.want((message["layers"][0], message["layers"][1]))
                self._asked = connection, message["order"]
                self._announce()
        elif kind == "form" and engine and self._rendezvous:
            self._halt()
            self._relay = Relay(
                engine,
                self._loader.computing,
                self._rendezvous,
                message,
                lambda text: _tell(connection, text),
            )

    def _halt(self) -> None:
        if self._relay:
            self._relay.abandon()
        self._relay = None

    def _vitals(self) -> Vitals:
        own, relay = numbers(read(Path("/proc/self/status"))), self._relay
        most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Vitals(
            used=own.get("VmRSS", 0) * 1024 or most,
            peak=own.get("VmHWM", 0) * 1024 or most,
            available=(memory(Path("/")) or {}).get("available"),
            gpu_room=self._loader.gpu_room,
            read=self._loader.read,
            awaits=relay.awaits if relay else None,
        )


def _tell(connection: ClientConnection, text: str) -> None:
    with contextlib.suppress(OSError, WebSocketException):  # the thread that reads will dial again
        connection.send(text)


def _tune_libraries(threads: int) -> None:
    """Settings that must precede torch's import. The memory estimate relies on the bounded caches."""
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads), OPENBLAS_NUM_THREADS="1")
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="32", LRU_CACHE_CAPACITY="32")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # glibc otherwise raises its threshold as it goes, and freed activations pile up in its heaps.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
        mallopt(_M_ARENA_MAX, 2)
