"""The network's service. It mends what differs every second, and takes up an update without a restart."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

from ..base.files import explain_os_error, write_json
from ..base.findings import Refusal
from .device import Device, has_firewall, install_firewall
from .guard import job_cgroups
from .hub import Hub
from .role import Role, log
from .settings import FORMAT, SETTINGS, Names, NetworkSettings, read_record
from .spoke import Spoke

FIREWALL_TICKS = 5  # a reload of the host's firewall may have flushed it, or nft may have failed


class _Service:
    def __init__(self, names: Names) -> None:
        record = read_record(names.settings, SETTINGS)
        if not record:
            sys.exit(f"{names.settings} is missing or damaged. Run `fdl-deploy up`, which writes it again.")
        self.names, self.version = names, record["version"]
        self.settings = NetworkSettings.from_json(record["settings"])
        self.role: Role | None = None
        self.published: dict[str, Any] = {}
        self.cgroups: dict[str, int] | None = None  # the jobs' at the last try; None while there is no table
        self.guarded: list[int] = []
        self.guard_fault: str | None = None

    def _keep_firewall(self, tick: int) -> None:
        """Where nft refuses a job's rules, as an old one does, the tunnel runs and they are tried again."""
        cgroups = job_cgroups(self.names.cluster)
        if cgroups == self.cgroups and tick % FIREWALL_TICKS:
            return
        if self.cgroups is not None and not has_firewall(self.names):
            self.cgroups, self.guarded = None, []
        if cgroups == self.cgroups and not self.guard_fault:
            return
        try:
            install_firewall(self.settings, cgroups)
            self.guarded, self.guard_fault = list(cgroups.values()), None
        except Refusal as refusal:
            if self.cgroups is None:
                install_firewall(self.settings)
            if cgroups and not self.guard_fault:
                log.warning("The job's ports are open to public addresses until this works: %s", refusal)
            self.guard_fault = refusal.findings[0].cause
        self.cgroups = cgroups

    def reconcile(self, tick: int) -> dict[str, Any]:
        try:
            self._keep_firewall(tick)
            if self.role is None:
                kind = Hub if self.settings.hub else Spoke
                self.role = kind(self.settings, self.names.secret.read_text())
            return self.role.reconcile(tick)
        except OSError as error:
            return {"connected": False, "fault": explain_os_error(error).to_json()}
        except Refusal as refusal:
            return {"connected": False, "fault": refusal.to_json()}

    def publish(self, status: dict[str, Any]) -> None:
        status = {"format": FORMAT, "version": self.version, "fault": None, **status}
        status.update(guarded=self.guarded, guard_fault=self.guard_fault)
        if status["fault"] not in (None, self.published.get("fault")):
            log.warning("%s", Refusal.from_json(status["fault"]))
        if status != self.published:
            with contextlib.suppress(OSError):
                write_json(self.names.status, status)
                self.published = status

    @property
    def is_outdated(self) -> bool:
        return bool(read_record(self.names.settings, SETTINGS).get("version", self.version) != self.version)


def _notify_ready() -> None:
    """Tell systemd that what waits for the network may start."""
    if place := os.environ.pop("NOTIFY_SOCKET", ""):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stream:
            stream.sendto(b"READY=1", "\0" + place[1:] if place.startswith("@") else place)


def _crash(failure: Any) -> None:
    """A thread's bug must not leave a service that looks alive."""
    log.error("a thread failed", exc_info=failure.exc_value)
    os._exit(1)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    threading.excepthook = _crash
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    service = _Service(Names(sys.argv[1]))
    try:
        for tick in itertools.count():
            service.publish(service.reconcile(tick))
            _notify_ready()
            time.sleep(1)
            if service.is_outdated:  # the interfaces, and wireguard-go, stay as they are
                os.execv(sys.executable, [sys.executable, "-IS", *sys.argv])
    except SystemExit:  # the firewall stays, so that nothing meant for the tunnel leaves by another way
        for name in (service.names.enrolment, service.names.interface):
            Device(name).remove()
        with contextlib.suppress(OSError):
            service.names.status.unlink()
