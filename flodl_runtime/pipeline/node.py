"""A stage's life: hold the port, load once, and stay connected to the controller."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import threading
import time
from typing import TYPE_CHECKING

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection

from flodl_modules.module_utils.address import join_address, listen, own_address
from flodl_modules.module_utils.findings import refuse

from ..process import log, spawn
from ..protocol import LOADING_SILENCE_LIMIT, SILENCE_LIMIT, Message, Step, decode, encode, printable
from ..settings import Settings
from .config import StageConfig
from .dial import admitted, introduce

if TYPE_CHECKING:
    from .engine import Engine
    from .links import Rendezvous
    from .relay import Relay

REDIAL_AFTER = 0.5
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _M_ARENA_MAX = -3, -1, -8


def main(settings: Settings) -> None:
    config = StageConfig.parse(settings)
    _tune_libraries(config.threads)
    Node(config).run()


class Node:
    def __init__(self, config: StageConfig) -> None:
        self._config = config
        self._ip = own_address(config.address, config.peers)
        self._listener = listen(self._ip, config.port)
        self._dialled = threading.Event()
        self._loaded: tuple[Engine, Rendezvous] | None = None
        self._connection: ClientConnection | None = None
        self._relay: Relay | None = None

    def run(self) -> None:
        config = self._config
        place, own = join_address(*config.controller), join_address(self._ip, config.port)
        log.info("Stage %s listens on %s and dials the controller at %s.", config.addr, own, place)
        spawn("load", self._load)
        node, trouble = introduce(config, self._ip), ""
        while True:
            try:
                with admitted(config, node) as connection:
                    log.info("Admitted by the controller at %s.", place)
                    trouble = ""
                    self._dialled.set()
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
        config = self._config
        self._dialled.wait()  # a refusal should not wait for torch
        began = time.monotonic()
        log.info("Loading layers %d:%d of %s.", *config.layers, config.model_name)
        self._note_progress("starting", 0, 0)
        try:
            from .engine import Engine
            from .links import Rendezvous
        except (ImportError, OSError) as error:
            fix = "Run `fdl-deploy up`. To force a new environment, first delete the host's envs/ folder."
            raise refuse("torch-broken", f"torch cannot be imported: {error}.", fix) from None
        self._note_progress("torch", 0, 0)
        engine = Engine(
            config,
            config.layers,
            config.weights,
            lambda done, total: self._note_progress("weights", done, total),
        )
        self._loaded = engine, Rendezvous(self._ip, self._listener)
        self._note_progress("loaded", engine.weight_bytes, engine.weight_bytes)
        log.info("Loaded at %s on %s in %.1f s.", config.precision, config.device, time.monotonic() - began)
        self._announce()

    def _note_progress(self, phase: str, done: int, total: int) -> None:
        """Replaced whole but not synced: it is worth nothing after a crash."""
        path = self._config.progress_file
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_name(path.name + ".new")
        fresh.write_text(json.dumps({"format": 1, "phase": phase, "bytes": done, "total": total}) + "\n")
        fresh.replace(path)

    def _announce(self) -> None:
        connection, loaded = self._connection, self._loaded
        if connection and loaded:
            _tell(connection, encode("loaded", gpus=loaded[0].gpus))

    def _obey(self, connection: ClientConnection) -> None:
        self._connection = connection
        try:
            self._announce()
            while True:
                limit = SILENCE_LIMIT if self._loaded else LOADING_SILENCE_LIMIT
                self._handle(connection, decode(connection.recv(limit)))
        finally:
            self._connection = None
            self._halt()

    def _handle(self, connection: ClientConnection, message: Message) -> None:
        kind = message["type"]
        if kind == "ping":
            connection.send(encode("pong"))
        elif kind == "step" and self._relay:
            self._relay.submit(Step.from_json(message["step"]))
        elif kind == "halt":
            self._halt()
        elif kind == "form" and self._loaded:
            from .relay import Relay

            self._halt()
            self._relay = Relay(*self._loaded, message, lambda text: _tell(connection, text))

    def _halt(self) -> None:
        if self._relay:
            self._relay.abandon()
        self._relay = None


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
