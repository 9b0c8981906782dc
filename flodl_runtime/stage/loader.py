"""Loads the layers that the controller assigns, and fetches their weights from it where they are missing."""

from __future__ import annotations

import contextlib
import gc
import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from flodl_modules.module_utils.base.files import remove, sha256_file
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.ledger import Ledger
from flodl_modules.module_utils.base.tls import SERVER_NAME
from flodl_modules.module_utils.install.weights import SUFFIX
from flodl_modules.module_utils.model.tensors import stage_units

from ..integrity import DIGEST_HEADER, FETCHED_LEDGER, Damaged
from ..links.credentials import host_credentials
from ..process import log
from ..protocol import Range
from .config import StageConfig
from .stored import is_readable, readable_layers

if TYPE_CHECKING:
    from .engine import Engine

FETCH_AGAIN_AFTER = 2.0
_BLOCK = 1 << 20


class _Superseded(Exception):
    """Other layers were asked for while these were loading."""


class LayerLoader:
    """Keeps an engine loaded with the wanted layers. It imports torch only in `start_torch`."""

    def __init__(self, config: StageConfig) -> None:
        self.wanted = config.layers
        self.engine: Engine | None = None  # only while it has the wanted layers
        self.computing = threading.Lock()  # an engine is never closed in the middle of a step
        self.read = 0  # grows while it loads
        self.gpu_rooms: list[int] = []  # the memory of each card that this stage holds or could take
        self._config = config
        self._turn = threading.Condition()

    def want(self, layers: Range) -> None:
        with self._turn:
            if layers != self.wanted:
                self.wanted, self.engine = layers, None
                self._turn.notify()

    def readable_units(self) -> set[str]:
        return self._units_in(self._config.weights + self._config.spare_weights)

    def _units_in(self, files: Iterable[Path]) -> set[str]:
        config = self._config
        return readable_layers(config.architecture, files, config.precision, config.integrity.checker())

    def start_torch(self) -> None:
        self._note_progress("starting", 0, 0)
        try:
            from . import engine, links  # noqa: F401
        except (ImportError, OSError) as error:
            fix = "Run `fdl-deploy up`. To force a new environment, first delete the host's envs/ folder."
            raise refuse("torch-broken", f"torch cannot be imported: {error}.", fix) from None
        if not self._config.layers:  # its layers will be chosen by this
            self._measure_cards()
        self._note_progress("torch", 0, 0)

    def _measure_cards(self) -> None:
        from . import allocation, devices

        self.gpu_rooms = list(map(devices.room, allocation.cards(self._config)))

    def keep_loaded(self, on_loaded: Callable[[], None]) -> None:
        loaded: Engine | None = None
        while True:
            with self._turn:
                self._turn.wait_for(lambda: self.wanted and not self.engine)
                layers = self.wanted
            assert layers
            if loaded and loaded.layers != layers:
                with self.computing:
                    loaded.close()
                loaded = None
            try:
                loaded = loaded or self._load(layers)
            except _Superseded:
                continue
            except Damaged as error:
                if self._config.fetch_dir is None:
                    raise
                log.warning("%s Taking that part from the controller.", error.findings[0].cause)
                time.sleep(FETCH_AGAIN_AFTER)
                continue
            except ControllerLost as error:
                log.info("Cannot fetch weights: %s. Trying again.", error)
                time.sleep(FETCH_AGAIN_AFTER)
                continue
            with self._turn:
                self.engine = loaded if self.wanted == layers else None
            on_loaded()

    def _load(self, layers: Range) -> Engine:
        from .engine import Engine

        def progress(phase: str, done: int, total: int) -> None:
            if self.wanted != layers:
                raise _Superseded
            self._note_progress(phase, done, total)

        gc.collect()  # a load that was given up may still hold its tensors
        config, began = self._config, time.monotonic()
        log.info("Loading layers %d:%d of %s.", *layers, config.model_name)
        files = list(config.weights)
        needed = set(stage_units(config.architecture, *layers))
        if layers != config.layers or (config.fetch_dir and not needed <= self._units_in(files)):
            check, near = config.integrity.checker(), config.weights + config.spare_weights
            files = [file for file in near if is_readable(file, check)]
            files += fetch_missing(
                config, layers, self.readable_units(), lambda *at: progress("fetching", *at)
            )
        engine = Engine(
            config, layers, files, lambda *at: progress("weights", *at), config.integrity.checker()
        )
        self._measure_cards()
        self._note_progress("loaded", engine.weight_bytes, engine.weight_bytes)
        log.info(
            "Loaded at %s on %s in %.1f s.", config.precision.name, config.device, time.monotonic() - began
        )
        return engine

    def _note_progress(self, phase: str, done: int, total: int) -> None:
        """Replaced whole but not synced: it is worth nothing after a crash."""
        self.read += 1
        path = self._config.progress_file
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_name(path.name + ".new")
        fresh.write_text(json.dumps({"format": 1, "phase": phase, "bytes": done, "total": total}) + "\n")
        fresh.replace(path)


class ControllerLost(Exception):
    """The transfer broke off, or was refused. What had arrived whole is kept."""


def fetch_missing(
    config: StageConfig, layers: Range, held: Collection[str], progress: Callable[[int, int], None]
) -> list[Path]:
    """The files of the units that are not `held`. All else that was ever fetched is removed."""
    if config.fetch_dir is None:
        return []
    from .formats.pack import pack_file  # numpy must not be imported before its threads are set

    folder = config.fetch_dir / f"{config.signature}-{config.precision.name}"
    units = [unit for unit in stage_units(config.architecture, *layers) if unit not in held]
    files = {unit: folder / (unit + SUFFIX) for unit in units}
    folder.mkdir(parents=True, exist_ok=True)
    ledger_file = config.fetch_dir / FETCHED_LEDGER
    for spare in {*config.fetch_dir.iterdir(), *folder.iterdir()} - {folder, ledger_file, *files.values()}:
        remove(spare)
    ledger, check = Ledger(ledger_file), config.integrity.checker()
    for unit, file in files.items():
        if unit not in readable_layers(config.architecture, [file], config.precision, check):
            raw = folder / "arriving"
            try:
                if _download(config, unit, raw, progress) != sha256_file(raw):
                    raise ControllerLost(f"{unit} arrived with the wrong SHA-256")
                pack_file(raw, file, config.precision)
                ledger.record(file)
            finally:
                remove(raw)
    return list(files.values())


def _download(config: StageConfig, unit: str, file: Path, progress: Callable[[int, int], None]) -> str:
    """Returns the SHA-256 that the unit must have."""
    path = f"/weights/{config.signature}/{unit}"
    context = host_credentials(config.token).client_context()
    with contextlib.closing(http.client.HTTPConnection("controller")) as link, file.open("wb") as stream:
        with _as_controller_lost():
            plain = socket.create_connection(config.controller, config.stall_timeout)
            link.sock = context.wrap_socket(plain, server_hostname=SERVER_NAME)
            link.request("GET", path)
            response = link.getresponse()
            if response.status != 200:
                raise ControllerLost(f"the controller answered {response.status} for {unit}")
            total, sha256 = int(response.headers["content-length"]), response.headers[DIGEST_HEADER]
        while stream.tell() < total:
            with _as_controller_lost():
                block = response.read(_BLOCK)
            if not block:
                raise ControllerLost(f"{unit} was cut short")
            stream.write(block)
            progress(stream.tell(), total)
    return str(sha256)


@contextlib.contextmanager
def _as_controller_lost() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
        raise ControllerLost(getattr(error, "strerror", None) or error) from None
