"""Installs the network's service on this host and waits for its tunnel, or removes all of it."""

from __future__ import annotations

import hashlib
import inspect
import io
import json
import os
import sys
import zipfile
from typing import Any

from ..base import account, address, commands, diffs, files, findings, layout, proof, records
from ..base.diffs import Diff, diff_of
from ..base.files import digest, remove, write_atomically
from ..base.findings import Refusal, refuse
from ..system.services import PATIENCE, has_systemd, systemctl, try_systemctl
from ..system.unit import SYSTEM_UNITS, UnitFile, install_step, quote
from . import daemon, device, guard, hub, role, spoke
from . import settings as settings_module
from .obstacles import obstacles
from .settings import FORMAT, STATUS, Names, NetworkSettings, read_record

UNCONNECTED = "connect to the hub"


def zipapp() -> bytes:
    """The service alone, so that it is updated only when its own code changes."""
    packages = {
        "flodl": (),
        "flodl/base": (account, address, commands, diffs, files, findings, layout, proof, records),
        "flodl/network": (daemon, device, guard, hub, role, settings_module, spoke),
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), "from flodl.network.daemon import main\n\nmain()\n")
        for package, modules in packages.items():
            archive.writestr(zipfile.ZipInfo(f"{package}/__init__.py"), "")
            for module in modules:
                name = f"{package}/{module.__name__.rpartition('.')[2]}.py"
                archive.writestr(zipfile.ZipInfo(name), inspect.getsource(module))
    return data.getvalue()


def unit_text(names: Names) -> str:
    python = sys.executable if sys.prefix == sys.base_prefix else os.path.realpath(sys.executable)
    command = ["-c", 'exec "$@"', "flodl", python, "-IS", str(names.app), names.cluster]
    return f"""\
# Written by flodl-deploy. The next deploy undoes any edit.
[Unit]
Description=flodl-deploy private network of cluster {names.cluster}
StartLimitIntervalSec=0
After=network.target nftables.service
Before=network-online.target

[Service]
Type=notify
ExecStart=/bin/sh {" ".join(map(quote, command))}
Restart=always
RestartSec=1
KillMode=mixed
OOMPolicy=continue
TimeoutStartSec=40
TimeoutStopSec=20

[Install]
WantedBy=multi-user.target
"""


def status_of(cluster: str) -> dict[str, Any]:
    return read_record(Names(cluster).status, STATUS)


def _unit(names: Names) -> UnitFile:
    return UnitFile(SYSTEM_UNITS / names.unit, unit_text(names))


def network_diffs(settings: NetworkSettings) -> list[Diff]:
    sides = (NetworkSettings.installed(settings.cluster), settings)
    texts = (json.dumps(one.to_json(), indent=1, sort_keys=True) + "\n" if one else "" for one in sides)
    return diff_of(str(settings.names.settings), *texts) + _unit(settings.names).diffs()


def _runs(names: Names) -> bool:
    return try_systemctl("is-active", names.unit).ok


def ensure_network(
    settings: NetworkSettings, secret: str, *, wait: float, in_use: bool = False, check: bool
) -> list[str]:
    """Returns what had to change, in words. `in_use` is whether a job runs on the installed network."""
    if found := obstacles(settings):
        raise Refusal(found)
    names, app = settings.names, zipapp()
    steps = _remove_if_other(settings, in_use=in_use, check=check)
    version = digest([settings.to_json(), hashlib.sha256(app).hexdigest(), proof.fingerprint(secret)])
    record = {"format": FORMAT, "version": version, "settings": settings.to_json()}
    wanted = {  # the settings come after what they announce
        names.secret: (secret.encode(), 0o600),
        names.app: (app, 0o644),
        names.settings: (json.dumps(record, indent=1, sort_keys=True).encode(), 0o644),
    }
    stale = [file for file, (data, _) in wanted.items() if not file.is_file() or file.read_bytes() != data]
    runs = _runs(names)
    unit, had = _unit(names), not steps and names.settings.exists()
    fault = unit.fault()
    if stale:
        steps.append(f"write the private network's {', '.join(file.name for file in stale)}")
    steps += [install_step("the private network", fault if had else None)] if fault else []
    steps += [] if runs else ["start the private network"]
    if check:
        return steps or ([] if status_of(settings.cluster).get("connected") else [UNCONNECTED])
    if stale:
        for folder in (names.folder.parent, names.folder):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        for file in stale:
            write_atomically(file, *wanted[file])
    if fault:
        unit.write()
        systemctl("enable", names.unit)
    if not runs:
        remove(names.status)
        systemctl("start", names.unit)
    _await_tunnel(names, version, wait)
    return steps


def _remove_if_other(settings: NetworkSettings, *, in_use: bool, check: bool) -> list[str]:
    """Another subnet, port or hub is another network."""
    old = NetworkSettings.installed(settings.cluster)
    if old is None or old.identity == settings.identity:
        return []
    if in_use:
        cause = "The private network's subnet, port or controller's host has changed, and a job runs on it."
        raise refuse("network-in-use", cause, "Run `fdl-deploy down` first.", permanent=True)
    return remove_network(settings.cluster, check=check)


def _await_tunnel(names: Names, version: str, wait: float) -> None:
    def status() -> dict[str, Any]:
        found = status_of(names.cluster)
        return found if found.get("version") == version else {}

    if commands.wait_for(lambda: status().get("connected"), wait):
        return
    log = commands.run(["journalctl", "-u", names.unit, "-n", "15", "-o", "cat"], stall=PATIENCE).output
    if fault := status().get("fault"):
        raise Refusal(Refusal.from_json(fault).findings, log=log)
    cause = f"{names.unit} did not report within {wait:.0f} s."
    raise refuse("network-failed", cause, f"See `journalctl -u {names.unit}`.", log=log)


def remove_network(cluster: str, *, check: bool) -> list[str]:
    """The service, its interfaces, its rules and its keys. It works where no systemd runs, too."""
    names = Names(cluster)
    unit = SYSTEM_UNITS / names.unit
    if not (names.folder.exists() or unit.exists()):
        return []
    if os.geteuid() != 0:
        cause = f"The private network of {cluster} runs here, and this login is not root."
        raise refuse("needs-root", cause, "Set deploy.become: true.")
    if not check:
        systemd = has_systemd()
        if systemd and (unit.is_file() or _runs(names)):  # it outlives a deleted or masked unit
            systemctl("stop", names.unit)
        for name in (names.enrolment, names.interface):
            device.Device(name).remove()
        device.remove_firewall(names)
        _unit(names).remove()
        for path in (names.status, names.folder):
            remove(path)
        for folder in (names.folder.parent, names.status.parent):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
        if systemd:
            systemctl("daemon-reload")
    return ["remove the private network"]
