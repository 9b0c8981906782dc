"""What the hub and a spoke have in common: a key of their own, an interface, and a record across reboots."""

from __future__ import annotations

import logging
import threading
from pathlib import Path
from typing import Any, Callable, Mapping

from ..base.files import write_json
from .device import Device, Peer, public_key, tool
from .settings import FORMAT, NetworkSettings, read_record

log = logging.getLogger("network")


def spawn(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def own_keys(folder: Path) -> tuple[str, str]:
    """Made here, and only ever given to `wg`. A copy of this disk on another machine makes its own."""
    identity = Path("/etc/machine-id")
    machine = identity.read_text().strip() if identity.exists() else ""
    record = read_record(folder / "key.json")
    if record.get("machine") != machine:
        record = {"format": FORMAT, "machine": machine, "private": tool("wg", "genkey").strip()}
        write_json(folder / "key.json", record, 0o600)
    return record["private"], public_key(record["private"])


class Role:
    def __init__(self, settings: NetworkSettings, secret: str) -> None:
        self.settings, self.secret = settings, secret
        self.keys = own_keys(settings.names.folder)
        self.device = Device(settings.names.interface)
        self.lock = threading.Lock()
        self._file = settings.names.folder / "state.json"
        record = read_record(self._file)
        self.stored = record.get("state") if record.get("key") == self.keys[1] else None

    def tend(self, tick: int) -> dict[str, Any]:
        """Bring the interface in line. Called every second; returns the status."""
        raise NotImplementedError

    def bring_up(self, address: str) -> Mapping[str, Peer]:
        settings = self.settings
        return self.device.ensure(
            self.keys, settings.port, f"{address}/{settings.network.prefixlen}", settings.mtu
        )

    def store(self, state: Any) -> None:
        if state != self.stored:
            self.stored = state
            try:
                write_json(self._file, {"format": FORMAT, "key": self.keys[1], "state": state}, 0o600)
            except OSError as error:  # a full disk must not stop the tunnel
                log.warning("cannot write %s: %s", self._file, error.strerror)
