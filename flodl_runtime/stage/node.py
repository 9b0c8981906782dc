"""A stage's process: it listens on its port, stays connected to the controller and follows its orders.

Importing this must load neither torch nor numpy. Their threads are set through the environment first, and a
node that is refused should not wait for them. So `links`, `relay` and `engine` are imported late.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import os
import resource
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection

from flodl_modules.module_utils.base.address import join_address, listen, own_address
from flodl_modules.module_utils.base.findings import OUT_OF_MEMORY, Finding, Refusal
from flodl_modules.module_utils.base.gpu_faults import read_faults
from flodl_modules.module_utils.base.looks import numbers, read
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_modules.module_utils.system.hardware import memory

from ..links.connect import BROKEN, connect
from ..links.credentials import host_credentials
from ..named_keys import NamedKeys
from ..process import before_failing, log, spawn
from ..protocol import (
    LOADING_SILENCE_LIMIT,
    MAX_GPU_FAULTS,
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
from .config import Draft, StageConfig
from .controllers import Controllers
from .listener import LinkListener
from .loader import LayerLoader

if TYPE_CHECKING:
    from .links import Rendezvous
    from .relay import Relay

REDIAL_AFTER = 0.5
READ_FAULTS_EVERY = 1.0
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _M_ARENA_MAX = -3, -1, -8


def main(settings: Settings) -> None:
    config = StageConfig.parse(settings)
    _tune_libraries(config.threads)
    os.environ.setdefault("TRITON_CACHE_DIR", str(config.progress_file.with_name("triton")))
    for name in ("MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH") if config.device == "vulkan" else ():
        os.environ.setdefault(name, str(config.progress_file.parent / "shaders"))
    Node(config).run()


class Node:
    """One thread talks to the controller, one loads layers, and a `Relay` runs each epoch."""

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
        self._connection: ClientConnection | None = None
        self._gpu_faults: list[Message] = []
        self._controllers = Controllers(config)
        self._keys = NamedKeys(config.keys_file or config.progress_file.with_suffix(".keys"))
        self._served: tuple[tuple[str, int], Message] | None = None  # a controller, and what served under it

    def run(self) -> None:
        config = self._config
        place, own = join_address(*config.controller), join_address(self._ip, config.port)
        log.info("Stage %s listens on %s and dials the controller at %s.", config.addr, own, place)
        before_failing(self._report_fault)
        spawn("load", self._load)
        spawn("health", self._follow_health)
        node, controllers = self._hello(), self._controllers
        troubles: dict[str, str] = {}
        while True:
            place, hurries = join_address(*controllers.choose()), False
            try:
                with connect(controllers.current, config.token, node) as connection:
                    log.info("Admitted by the controller at %s.", place)
                    self._connection, troubles = connection, {}
                    controllers.admitted(connection)
                    self._loader.fetch_from(controllers.current)
                    self._follow_orders(connection)
            except Refusal as refusal:
                controllers.refused(refusal)
            except BROKEN as error:
                closed = isinstance(error, ConnectionClosed) and "the connection closed"
                why = closed or printable(getattr(error, "strerror", None) or error)
                if why != troubles.get(place):
                    log.info("No controller at %s (%s). Dialling again; loaded weights are kept.", place, why)
                troubles[place], hurries = why, controllers.lost(error)
            self._dialled.set()
            time.sleep(REDIAL_AFTER / 10 if hurries else REDIAL_AFTER)

    def _report_fault(self, finding: Finding) -> None:
        """Let `status` say why this process ends, where the user must make room for it."""
        if self._connection and finding.code == OUT_OF_MEMORY:
            _tell(self._connection, encode("fault", cause=finding.cause, fix=finding.fix))

    def _load(self) -> None:
        self._dialled.wait()  # a refusal should not wait for torch
        self._loader.start_torch()
        from .links import Rendezvous

        self._rendezvous = Rendezvous(self._listener, self._credentials.client_context())
        if self._config.plan_file:
            spawn("plan", self._follow_plan, self._config.plan_file)
        self._loader.keep_loaded(self._announce)

    def _follow_plan(self, file: Path) -> None:
        """Take the share of the host's cores that the active release gives this stage."""
        from .compute import Cores

        known = None
        while True:
            with contextlib.suppress(Refusal, OSError):  # a release without this stage is about to stop it
                if (active := file.resolve()) != known:
                    threads, known = Settings.read(active).count("threads", 4096), active
                    if threads != (Cores.wanted or self._config.threads):
                        log.info("Computing with %d thread(s) from now on.", threads)
                        Cores.wanted = threads
            time.sleep(READ_FAULTS_EVERY)

    def _follow_health(self) -> None:
        """Keep reading the GPU faults that the agent notes, so that a slow disk delays no pong."""
        while True:
            faults = read_faults(self._config.progress_file.with_suffix(".health"))
            self._gpu_faults = [fault.to_json() for fault in faults[:MAX_GPU_FAULTS]]
            time.sleep(READ_FAULTS_EVERY)

    def _announce(self) -> None:
        with self._asking:
            if self._asked and (engine := self._loader.engine):
                connection, order = self._asked
                facts = {name: getattr(engine, name) for name in ("gpus", "kernel", "blocks", "chunk")}
                facts |= {"draft": engine.draft and engine.draft.name, "no_draft": self._loader.no_draft}
                _tell(connection, encode("loaded", order=order, **facts))
                self._asked = None

    def _follow_orders(self, connection: ClientConnection) -> None:
        loader, heartbeat = self._loader, self._config.heartbeat_timeout
        try:
            for part in self._keys.parts():
                connection.send(encode("keys", keys=part))
            if self._served and self._served[0] != self._controllers.current:
                connection.send(encode("served", record=self._served[1]))
            connection.send(encode("offer", offer=self._offer().to_json(), vitals=self._vitals()))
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
        elif kind == "masks" and self._relay:
            self._relay.submit_masks(message["masks"])
        elif kind == "ping":
            connection.send(encode("pong", vitals=self._vitals()))
        elif kind == "halt":
            self._halt()
        elif kind == "keys":
            try:
                self._keys.merge(message["keys"])
            except OSError as error:
                log.warning("Cannot store the named keys: %s.", error.strerror)
        elif kind == "served":
            self._served = self._controllers.current, message["record"]
        elif kind == "restarting":
            self._controllers.expect_restart()
        elif kind == "assign":
            self._halt()
            named = message.get("draft")
            draft = Draft.parse(Settings(named, Path("the controller's order"))) if named else None
            with self._asking:
                self._loader.want((message["layers"][0], message["layers"][1]), draft)
                self._asked = connection, message["order"]
                self._announce()
        elif kind == "form" and engine and self._rendezvous:
            from .relay import Relay

            self._halt()
            self._relay = Relay(engine, self._rendezvous, message, lambda text: _tell(connection, text))

    def _halt(self) -> None:
        if self._relay:
            self._relay.abandon()
        self._relay = None

    def _hello(self) -> Message:
        """What the controller checks against its plan. `instance` tells this process from a twin."""
        config = self._config
        return {
            "version": VERSION,
            "instance": new_nonce(),
            "cluster": config.cluster,
            "release": config.release,
            "addr": config.addr,
            "host": config.host,
            "ip": self._ip,
            "port": config.port,
            "signature": config.signature,
            "layers": list(config.layers or ()),
            "precision": config.precision.name,
            "device": config.device,
            "context": config.context,
            "max_requests": config.max_requests,
        }

    def _offer(self) -> Offer:
        config = self._config
        return Offer(
            holds=self._loader.wanted,
            units=frozenset(self._loader.readable_units()),
            fetches=config.fetch_dir is not None,
            max_ram=config.max_ram,
            reserve=config.reserve,
            kv_cache=config.kv_cache,
            gpu_layers=0 if config.device == "cpu" else config.gpu_layers,
            gpu_build=sys.platform == "linux" and not importlib.metadata.version("torch").endswith("+cpu"),
        )

    def _vitals(self) -> Vitals:
        own, relay = numbers(read(Path("/proc/self/status"))), self._relay
        most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Vitals(
            used=own.get("VmRSS", 0) * 1024 or most,
            peak=own.get("VmHWM", 0) * 1024 or most,
            available=(memory(Path("/")) or {}).get("available"),
            gpu_capacities=self._loader.gpu_capacities,
            read=self._loader.read,
            awaits=relay.awaits if relay else None,
            gpu_faults=self._gpu_faults,
        )


def _tell(connection: ClientConnection, text: str) -> None:
    with contextlib.suppress(OSError, WebSocketException):  # the thread that reads will dial again
        connection.send(text)


def _tune_libraries(threads: int) -> None:
    """Settings that must precede torch's import. The memory estimate relies on the bounded caches."""
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads), OPENBLAS_NUM_THREADS="1")
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="32", LRU_CACHE_CAPACITY="32")
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # or a plain product may need a C compiler
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # glibc otherwise raises its threshold as it goes, and freed activations pile up in its heaps.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
        mallopt(_M_ARENA_MAX, 2)
