"""Where one host keeps one cluster's state.

The host's name is part of the path, so machines that share a home over NFS share nothing here.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ContextManager, Mapping, cast
from urllib.parse import quote

from .account import Account
from .files import digest, locked, modified_at, read_json
from .findings import damaged_records, refuse
from .records import Manifest, Service

FORMAT = 1
APP = "app.pyz"
LOCK_WAIT = 600.0
SETTLED = 120.0  # a service that has run this long no longer counts as failing
HANDED_OVER = "handed_over_at"  # in the status of an agent that is becoming another release's
HANDOVER_WAIT = 15.0
SERVICE_FILES = ("lock", "status", "fault", "health", "progress", "wake", "restart")
ABSENT = ...  # in a shape: the key may be missing
NUMBER = (int, float)
TEXT_OR_NONE = (str, None)
UNREADABLE = {"phase": "training"}  # in place of a damaged progress: a job may be running


def path_name(text: str) -> str:
    """Any text as one path component, different texts giving different components."""
    return quote(text, safe="").replace(".", "%2E") if text.startswith(".") else quote(text, safe="")


def read_stored(
    path: Path, shape: Any = None, *, entries: str = "", any_format: bool = False
) -> dict[str, Any] | None:
    """A record of ours, or None where it is missing, or is damaged or not of that `shape`.

    Damage is told to the user. A caller that only compares the record, or itself refuses, gives no shape.
    `entries` is the key of a list or dict in which a damaged entry costs only itself.
    `any_format` is for what the processes of two releases read of each other while both run.
    """
    record = read_json(path)
    if isinstance(record, dict) and isinstance(record.get("format", FORMAT), int):
        if record.get("format", FORMAT) > FORMAT and not any_format:
            cause = f"{path} has format {record['format']}, written by a newer flodl-deploy."
            raise refuse("newer-format", cause, "Upgrade flodl-deploy on this control node.", permanent=True)
        if shape is None or has_shape(record, shape):
            return record
        if entries and has_shape(rest := _with_sound_entries(record, entries, shape[entries]), shape):
            damaged_records.note([str(path)])
            return rest
    # The second read is for a file that has only just appeared.
    if shape is not None and (record is not None or (path.is_file() and read_json(path) is None)):
        damaged_records.note([str(path)])
    return None


def _with_sound_entries(record: dict[str, Any], key: str, shape: Any) -> dict[str, Any]:
    rest = dict(record)
    found = rest.pop(key, None)
    if isinstance(found, list) and has_shape([], shape):
        rest[key] = [one for one in found if has_shape([one], shape)]
    elif isinstance(found, dict):
        rest[key] = {name: one for name, one in found.items() if has_shape({name: one}, shape)}
    return rest


def has_shape(value: Any, shape: Any) -> bool:
    """Whether a JSON value has what its readers rely on.

    A shape is a type, None, ABSENT, `(one, or_another)`, `[each_item]`, `[first, second]`, `{"key": value}`,
    or a function that returns something true. The key `str` stands for all keys that are not named.
    """
    if isinstance(shape, type):
        return isinstance(value, shape)
    if isinstance(shape, tuple):
        return any(has_shape(value, one) for one in shape)
    if isinstance(shape, list) and isinstance(value, list):
        items = shape * len(value) if len(shape) == 1 else shape
        return len(items) == len(value) and all(map(has_shape, value, items))
    if isinstance(shape, dict) and isinstance(value, dict):
        wanted = {**dict.fromkeys(value if str in shape else (), shape.get(str)), **shape}
        return all(has_shape(value.get(key, ABSENT), one) for key, one in wanted.items() if key is not str)
    try:
        return bool(shape(value)) if callable(shape) else value is shape
    except (LookupError, TypeError, ValueError):
        return False


def optional(**shapes: Any) -> dict[str, Any]:
    """The shape of a dict that may lack any of these keys."""
    return {key: (shape, ABSENT) for key, shape in shapes.items()}


def exactly(**shapes: Any) -> dict[Any, Any]:
    """The shape of a dict with no other keys, such as a dataclass's fields."""
    return {str: ABSENT, **shapes}


def is_refusal(value: Any) -> bool:
    return has_shape(value, {"findings": [FINDING], **optional(log=str)}) and bool(value["findings"])


FINDING = {"code": str, "cause": str, "fix": str, **optional(severity=str, hosts=[str])}
_STATUS = {
    **optional(pid=int, child=(int, None), release=str, port=(int, None), failures=int),
    **optional(fault=(is_refusal, None), stop_timeout=NUMBER, handed_over_at=NUMBER),
}
_PROGRESS = {
    **optional(pid=int, attempt=int, phase=str, release=str, fault=(is_refusal, None), failing_for=NUMBER),
    **optional(binary=str, stamps=dict, via=[str, int], dialing_at=NUMBER, uses=[(str, None)]),
}


@dataclass(frozen=True)
class Layout:
    root: Path

    @classmethod
    def of(cls, account: Account, home: str | None, cluster: str, host: str) -> Layout:
        return cls(account.flodl_home(home) / "clusters" / cluster / "hosts" / path_name(host))

    @property
    def flodl_home(self) -> Path:
        return self.root.parents[3]

    @property
    def current(self) -> Path:
        """A link to the active release."""
        return self.root / "current"

    @property
    def incoming(self) -> Path:
        """Files on their way from the control node, until they are installed."""
        return self.root / "incoming"

    @property
    def releases(self) -> Path:
        return self.root / "releases"

    @property
    def envs(self) -> Path:
        return self.root / "envs"

    @property
    def pythons(self) -> Path:
        return self.root / "pythons"

    @property
    def fetched(self) -> Path:
        """Weights that nodes took from the controller."""
        return self.root / "fetched"

    @property
    def saved(self) -> Path:
        """Files that were in the way, and were not as we wrote them."""
        return self.root / "saved"

    @property
    def state(self) -> Path:
        return self.root / "state"

    @property
    def retiring(self) -> Path:
        """It exists while the host waits for its job to end, and then leaves."""
        return self.state / "retiring.json"

    @property
    def run(self) -> Path:
        return self.root / "run"

    def service_file(self, service: str, kind: str) -> Path:
        """`kind` is one of SERVICE_FILES."""
        return self.run / f"{service}.{kind}"

    def progress(self, service: str) -> dict[str, Any]:
        """What a training host's service has last said of itself. It may have ended since."""
        file = self.service_file(service, "progress")
        news = read_stored(file, _PROGRESS, any_format=True)
        return news or (dict(UNREADABLE) if str(file) in damaged_records and file.exists() else {})

    def log(self, service: str) -> Path:
        return self.root / "logs" / f"{service}.log"

    def agent_command(self, service: str) -> list[str]:
        python, app = self.current / "env/bin/python", self.current / APP
        return [str(python), "-I", str(app), "agent", str(self.root), service]

    def lock(self) -> ContextManager[None]:
        return locked(self.root / "lock", LOCK_WAIT)

    def manifest(self, release: str | None = None) -> Manifest | None:
        """What a release was made from, by default the active one. None if that record has been edited."""
        folder = self.releases / release if release else self.current.resolve()
        record = read_stored(folder / "release.json")
        return cast(Manifest, record) if digest(record) == folder.name else None

    def service(self, name: str, release: str | None = None) -> Service | None:
        """As a release defines it, by default the active one."""
        manifest = self.manifest(release)
        return manifest.get("services", {}).get(name) if manifest else None

    def running(self) -> dict[str, dict[str, Any]]:
        """The status of each live agent, empty until it has one. Its lock shows that it lives."""
        agents = {}
        for lock in sorted(self.run.glob("*.lock")):
            file = lock.with_suffix(".status")
            with contextlib.suppress(FileNotFoundError):  # a purge may be removing it
                # The second look is for an agent that has finished handing over since the first.
                if _is_held(lock) or _is_handing_over(_status_in(file)) or _is_held(lock):
                    status = _status_in(file)
                    agents[lock.stem] = {} if HANDED_OVER in status else status
        return agents


def has_job(progress: Mapping[str, Any], status: Mapping[str, Any]) -> bool:
    """Whether a training host's progress tells of a job, and is that of its agent's present child."""
    child = status.get("child")
    is_current = child and progress.get("pid", child) == child
    return bool(is_current) and progress.get("phase") in ("dialing", "training")


def _status_in(file: Path) -> dict[str, Any]:
    return read_stored(file, _STATUS, any_format=True) or {}


def _is_held(lock: Path) -> bool:
    with lock.open() as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(stream, fcntl.LOCK_UN)  # closing would not free it where another thread has forked
    return False


def _is_handing_over(status: dict[str, Any]) -> bool:
    """Its lock is free until the new code runs. It cannot pass the lock on: an older release would wait."""
    if not 0 <= time.time() - status.get(HANDED_OVER, 0) < HANDOVER_WAIT:
        return False
    with contextlib.suppress(OSError, KeyError):
        os.kill(status["pid"], 0)
        return True
    return False


def own_ports(
    account: Account, home: str | None, cluster_name: str, host_name: str
) -> tuple[set[int], set[int]]:
    """The ports that this cluster's services hold on this host, and those of services that keep failing."""
    layout, held, restarting = Layout.of(account, home, cluster_name, host_name), set(), set()
    with contextlib.suppress(OSError):
        for name, status in layout.running().items():
            if "port" not in status:
                continue
            if status.get("child") or status.get("listens"):
                held.add(status["port"])
            written = modified_at(layout.service_file(name, "status"))
            if status.get("failures") and time.time() - written < SETTLED:
                restarting.add(status["port"])
    return held, restarting
