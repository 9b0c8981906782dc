"""Loads the layers that the controller assigns, and fetches their weights from it where they are missing."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flodl_modules.module_utils.base.files import remove, sha256_file
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.ledger import Ledger
from flodl_modules.module_utils.base.tls import SERVER_NAME
from flodl_modules.module_utils.install.weights import SUFFIX
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.tensors import file_precision, stage_units, units

from ..integrity import DIGEST_HEADER, FETCHED_LEDGER, Damaged
from ..links.credentials import host_credentials
from ..process import log
from ..protocol import Range
from .config import Draft, StageConfig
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
        self.read = 0  # grows while it loads
        self.gpu_capacities: list[int] = []  # the memory of each card that this stage holds or could take
        self.no_draft: str | None = None  # why the engine lacks the wanted draft model
        self._config, self._draft = config, config.draft
        self._turn = threading.Condition()

    def fetch_from(self, controller: tuple[str, int]) -> None:
        self._config = dataclasses.replace(self._config, controller=controller)

    def want(self, layers: Range, draft: Draft | None = None) -> None:
        """Ask for these layers. The controller's `draft` goes with the last ones, unless a plan says."""
        if layers == self._config.layers:
            draft = self._config.draft
        elif layers[1] < self._config.architecture.layers:
            draft = None
        with self._turn:
            if (layers, draft) != (self.wanted, self._draft):
                self.wanted, self._draft, self.engine = layers, draft, None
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

        self.gpu_capacities = list(map(devices.capacity, allocation.cards(self._config)))

    def keep_loaded(self, on_loaded: Callable[[], None]) -> None:
        loaded: Engine | None = None
        draft = None
        while True:
            with self._turn:
                self._turn.wait_for(lambda: self.wanted and not self.engine)
                layers, former, draft = self.wanted, draft, self._draft
            assert layers
            if loaded and (loaded.layers, former) != (layers, draft):
                loaded.close()
                loaded = None
            try:
                loaded = loaded or self._load(layers, draft)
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
                self.engine = loaded if (self.wanted, self._draft) == (layers, draft) else None
            on_loaded()

    def _load(self, layers: Range, draft: Draft | None) -> Engine:
        from .engine import Engine

        def progress(phase: str, done: int, total: int) -> None:
            if (self.wanted, self._draft) != (layers, draft):
                raise _Superseded
            self._note_progress(phase, done, total)

        gc.collect()  # a load that was given up may still hold its tensors
        config, began = self._config, time.monotonic()
        log.info("Loading layers %d:%d of %s.", *layers, config.model_name)
        files, fetching = list(config.weights), partial(progress, "fetching")
        needed = set(stage_units(config.architecture, *layers))
        if layers != config.layers or (config.fetch_dir and not needed <= self._units_in(files)):
            check, near = config.integrity.checker(), config.weights + config.spare_weights
            files = [file for file in near if is_readable(file, check)]
            files += fetch_missing(config, layers, self.readable_units(), fetching, draft)
        self.no_draft = None
        draft_files = self._draft_files(layers, draft, fetching) if draft else []
        if self.no_draft:
            log.warning("This stage goes without the draft model: it %s.", self.no_draft)
        check, kept = config.integrity.checker(), None if self.no_draft else draft
        engine = Engine(config, layers, files, partial(progress, "weights"), check, kept, draft_files)
        self._measure_cards()
        self._note_progress("loaded", engine.weight_bytes, engine.weight_bytes)
        log.info(
            "Loaded at %s on %s in %.1f s.", config.precision.name, config.device, time.monotonic() - began
        )
        return engine

    def _draft_files(self, layers: Range, draft: Draft, progress: Callable[[int, int], None]) -> list[Path]:
        """The draft model's weights. With no plan for it, a stage that lacks them or room goes without."""
        from .allocation import has_capacity

        config, planned = self._config, layers == self._config.layers
        files = [file for file in config.draft_weights if file.name.startswith(draft.prefix)]
        if planned and not config.fetch_dir:
            return files
        if not (planned or has_capacity(config, layers, draft.architecture)):
            self.no_draft = "has too little memory for it"
            return []
        check = config.integrity.checker()
        files = [file for file in files if is_readable(file, check)]
        held = readable_layers(draft.architecture, files, config.precision, check)
        missing = [unit for unit in units(draft.architecture) if unit not in held]
        if missing and not config.fetch_dir:
            self.no_draft = "lacks its weights"
        elif missing:
            try:
                files += _fetch(config, draft.architecture, draft.prefix, missing, progress)
            except NotServed as error:
                self.no_draft = f"could not fetch its weights: {error}"
        return files

    def _note_progress(self, phase: str, done: int, total: int) -> None:
        """Replace the progress file. It is not synced, as it is worth nothing after a crash."""
        self.read += 1
        path = self._config.progress_file
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_name(path.name + ".new")
        fresh.write_text(json.dumps({"format": 1, "phase": phase, "bytes": done, "total": total}) + "\n")
        fresh.replace(path)


class ControllerLost(Exception):
    """The transfer broke off, or was refused. What had arrived whole is kept."""


class NotServed(ControllerLost):
    """The controller is there, and does not hand out this unit."""


def fetch_missing(
    config: StageConfig,
    layers: Range,
    held: Collection[str],
    progress: Callable[[int, int], None],
    draft: Draft | None = None,
) -> list[Path]:
    """The files of the units that are not `held`. All else that was fetched is removed, but `draft`'s."""
    if config.fetch_dir is None:
        return []
    folder = _fetched_folder(config)
    missing = [unit for unit in stage_units(config.architecture, *layers) if unit not in held]
    kept = {folder, config.fetch_dir / FETCHED_LEDGER, *(folder / (unit + SUFFIX) for unit in missing)}
    kept.update(folder.glob(f"{draft.prefix}*{SUFFIX}") if draft else ())
    for spare in {*config.fetch_dir.iterdir(), *folder.iterdir()} - kept:
        remove(spare)
    return _fetch(config, config.architecture, "", missing, progress)


def _fetched_folder(config: StageConfig) -> Path:
    assert config.fetch_dir
    folder = config.fetch_dir / f"{config.signature}-{config.precision.name}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _fetch(
    config: StageConfig,
    arch: Architecture,
    prefix: str,
    names: list[str],
    progress: Callable[[int, int], None],
) -> list[Path]:
    """The files of these units of a model, each downloaded and packed unless it is here from before."""
    from .formats.pack import pack_file  # numpy must not be imported before its threads are set

    folder = _fetched_folder(config)
    files = {unit: folder / (prefix + unit + SUFFIX) for unit in names}
    ledger, check = Ledger(folder.with_name(FETCHED_LEDGER)), config.integrity.checker()
    for unit, file in files.items():
        if unit not in readable_layers(arch, [file], config.precision, check):
            raw = folder / "arriving"
            try:
                if _download(config, prefix + unit, raw, progress) != sha256_file(raw):
                    raise ControllerLost(f"{unit} arrived with the wrong SHA-256")
                pack_file(raw, file, file_precision(arch, config.precision))
                ledger.record(file)
            finally:
                remove(raw)
    return list(files.values())


def _download(config: StageConfig, unit: str, file: Path, progress: Callable[[int, int], None]) -> str:
    """Download a unit from the controller, and return the SHA-256 that it must have."""
    path = f"/weights/{config.signature}/{unit}"
    context = host_credentials(config.token).client_context()
    with contextlib.closing(http.client.HTTPConnection("controller")) as link, file.open("wb") as stream:
        with _as_controller_lost():
            plain = socket.create_connection(config.controller, config.stall_timeout)
            link.sock = context.wrap_socket(plain, server_hostname=SERVER_NAME)
            link.request("GET", path)
            response = link.getresponse()
            if response.status != 200:
                raise NotServed(f"the controller answered {response.status} for {unit}")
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
