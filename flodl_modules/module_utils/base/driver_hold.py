"""Keeps every agent on a machine out of new jobs while its GPU driver is installed, or it is about to reboot.

A deploy places its hold and then looks for a job. An agent records its job and then looks for a hold. So at
least one sees the other. A hold is an empty file in /run, where only root writes and a reboot leaves nothing.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import Iterator

from .files import modified_at, remove
from .findings import Finding

FOLDER, PREFIX = Path("/run"), "flodl-drivers."
REBOOT, REBOOT_WAIT = "reboot", 300.0  # by when the deploy that meant to reboot has gone
HELD = Finding(
    "driver-changing",
    "A deploy is changing this host's GPU driver, so it joins no job.",
    "Let that deploy finish.",
)


@contextlib.contextmanager
def holding() -> Iterator[None]:
    """The hold stands while its file is locked, so it lapses if this process is killed."""
    file = FOLDER / f"{PREFIX}{os.getpid()}"
    remove(file)
    with file.open("wb") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        file.chmod(0o644)  # for agents of any user
        try:
            yield
        finally:
            remove(file)


def hold_until_reboot() -> None:
    (FOLDER / f"{PREFIX}{REBOOT}").touch()


def driver_holds() -> list[Finding]:
    """The finding, while any hold stands."""
    return [HELD] * any(map(_stands, FOLDER.glob(f"{PREFIX}*")))


def _stands(file: Path) -> bool:
    if file.name == PREFIX + REBOOT:
        return abs(time.time() - modified_at(file)) < REBOOT_WAIT
    try:
        with file.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
