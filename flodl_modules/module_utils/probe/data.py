"""The data path: there, readable, alive, and a fingerprint by which hosts are compared."""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import time
from collections import deque
from pathlib import Path
from typing import Any

from ..base.findings import ERROR, WARNING, Finding
from ..base.looks import Seen
from ..base.mounts import MARKER_PREFIX, STALE, Mount, mount_of, stale
from ..base.request import Request

MAX_ENTRIES = 5000
SAMPLED_FILES = 64
SAMPLE_BYTES = 16 << 10  # at a file's start, middle and end
NOT_DATA = (MARKER_PREFIX, "lost+found", ".nfs", ".fuse_hidden", ".snapshot", ".zfs", ".DS_Store")


class _TooSlow(Exception):
    """The file system answers, but not fast enough for a fingerprint."""


def look_at_data(path: Path, checkpoints: Path | None, user: str, request: Request) -> Seen:
    root, deadline = Path(request.root), time.monotonic() + request.timeout / 2
    info: dict[str, Any] = {"path": str(path), "exists": True, "readable": False}
    seen = Seen({"data_path": info})
    mount = mount_of(Path(os.path.realpath(path)), root)
    try:
        if mount:
            info["fs_type"] = mount.fs_type
        os.statvfs(path)  # reaches the server, where a listing may come from a cache
        os.scandir(path).close()
        info["readable"] = True
        info.update(fingerprint(path, checkpoints, deadline))
    except _TooSlow:
        cause = f"The data path {path} is too slow to compare with other hosts in {request.timeout / 2:g} s."
        seen.findings.append(Finding("data-not-compared", cause, "Raise --timeout.", WARNING))
    except OSError as error:
        if error.errno == errno.ENOENT and not info["readable"]:
            seen.facts["data_path"] = {"path": str(path), "exists": False, "readable": False}
            seen.findings.append(_missing(path, request))
        else:
            info["readable"] = False
            is_stale = error.errno in STALE
            fault = (
                stale(path, "The data path", error, root)
                if is_stale
                else _unreadable(path, user, error, mount)
            )
            seen.findings.append(fault)
        return seen
    if request.data_source and not (mount and mount.point == os.path.realpath(path)):
        seen.findings.append(_missing(path, request))
    elif info.get("entries") == 0:
        cause = f"The data path {path} is empty."
        seen.findings.append(Finding("data-empty", cause, "Check that the data is mounted there.", WARNING))
    return seen


def _missing(path: Path, request: Request) -> Finding:
    if request.data_source:
        cause = f"data_source {request.data_source} is not mounted at {path}."
        return Finding(
            "data-not-mounted", cause, "Mount it there with sshfs and `-o ro,reconnect,allow_other`."
        )
    fix = "Mount or create it, name another with --data-path, or pass --skip-mount."
    severity = ERROR if request.data_path else WARNING
    return Finding("data-missing", f"The data path {path} does not exist.", fix, severity)


def _unreadable(path: Path, user: str, error: OSError, mount: Mount | None) -> Finding:
    cause = f"{user} cannot read {error.filename or path} in the data path: {error.strerror}."
    fix = f"Make it a folder whose every file {user} may read."
    if mount and mount.fs_type.startswith("fuse") and "allow_other" not in mount.options:
        fix = f"Mount {mount.point} with `-o allow_other` (a user needs user_allow_other in fuse.conf)."
    return Finding("data-unreadable", cause, fix)


def fingerprint(top: Path, skipped: Path | None, deadline: float) -> dict[str, Any]:
    """A digest of the first entries' names and sizes, level by level, and of samples of their bytes."""
    hasher, count = hashlib.sha256(), 0
    files: list[tuple[str, int]] = []
    folders = deque([""])
    visited = set()
    while folders and count < MAX_ENTRIES:
        folder = folders.popleft()
        for name in _names(top / folder, deadline)[: MAX_ENTRIES - count]:
            relative = os.path.join(folder, name)
            full = os.path.join(top, relative)
            if full == str(skipped):
                continue
            _check(deadline)
            count += 1
            status = os.stat(full) if os.path.exists(full) else os.lstat(full)
            size = status.st_size if stat.S_ISREG(status.st_mode) else -1
            hasher.update(os.fsencode(f"{relative}\0{size}\0"))
            if size >= 0:
                if not os.access(full, os.R_OK):
                    raise OSError(errno.EACCES, os.strerror(errno.EACCES), full)
                files.append((full, size))
            elif stat.S_ISDIR(status.st_mode) and os.path.realpath(full) not in visited:
                visited.add(os.path.realpath(full))
                folders.append(relative)
    for full, size in files[:: -(-len(files) // SAMPLED_FILES) or 1]:
        _check(deadline)
        with open(full, "rb", buffering=0) as stream:
            for offset in sorted({0, max(0, (size - SAMPLE_BYTES) // 2), max(0, size - SAMPLE_BYTES)}):
                hasher.update(os.pread(stream.fileno(), SAMPLE_BYTES, offset))
    return {"entries": count, "fingerprint": hasher.hexdigest()[:16]}


def _names(folder: Path, deadline: float) -> list[str]:
    names = []
    with os.scandir(folder) as listing:
        for entry in listing:
            _check(deadline)
            if not entry.name.startswith(NOT_DATA):
                names.append(entry.name)
    return sorted(names, key=os.fsencode)


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise _TooSlow
