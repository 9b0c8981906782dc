"""Weights from the controller, for layers that no deploy has delivered here."""

from __future__ import annotations

import contextlib
import http.client
import socket
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from flodl_modules.module_utils.base.files import remove, sha256_file
from flodl_modules.module_utils.base.ledger import Ledger
from flodl_modules.module_utils.base.tls import SERVER_NAME
from flodl_modules.module_utils.install.weights import SUFFIX
from flodl_modules.module_utils.model.tensors import stage_units

from ..integrity import DIGEST_HEADER, FETCHED_LEDGER
from ..links.credentials import host_credentials
from .config import StageConfig
from .stored import readable_layers

_BLOCK = 1 << 20


class ControllerLost(Exception):
    """The transfer broke off, or was refused. What had arrived whole is kept."""


def fetch_missing(
    config: StageConfig, layers: tuple[int, int], held: Collection[str], progress: Callable[[int, int], None]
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
        with _explained():
            plain = socket.create_connection(config.controller, config.stall_timeout)
            link.sock = context.wrap_socket(plain, server_hostname=SERVER_NAME)
            link.request("GET", path)
            response = link.getresponse()
            if response.status != 200:
                raise ControllerLost(f"the controller answered {response.status} for {unit}")
            total, sha256 = int(response.headers["content-length"]), response.headers[DIGEST_HEADER]
        while stream.tell() < total:
            with _explained():
                block = response.read(_BLOCK)
            if not block:
                raise ControllerLost(f"{unit} was cut short")
            stream.write(block)
            progress(stream.tell(), total)
    return str(sha256)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
        raise ControllerLost(getattr(error, "strerror", None) or error) from None
