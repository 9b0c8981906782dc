"""Inspects a host: runs checks in parallel, and reads the files and tools that they need.

Each check (a `Look`) runs apart with a time limit, so a hung mount or driver stops no other.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence, TypeVar

from .account import Account
from .bounded import bounded, is_only_looking
from .findings import Finding, Refusal
from .isolate import Overdue
from .request import Request

T = TypeVar("T")
_answers: dict[str, tuple[int, str, str]] = {}

QUOTE_LIMIT = 400
WIDTH = 64  # jobs at once

# A login's profile often sets these. A service has them only where the file's `env` gives them.
LOGIN_ONLY = (
    "LD_LIBRARY_PATH", "LD_PRELOAD", "HSA_OVERRIDE_GFX_VERSION", "ROCM_PATH", "HIP_PATH", "HSA_PATH",
    "CUDA_HOME",
)  # fmt: skip


@dataclass
class Seen:
    """What one check found: JSON values by name, and what is wrong."""

    facts: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Look:
    work: Callable[[], Seen]
    overdue: Finding  # what it means when the work does not end in time


def look_at(looks: Mapping[str, Look], request: Request, account: Account) -> dict[str, Seen]:
    """Run every check as the service's user, with the service's environment."""
    return dict(zip(looks, side_by_side([partial(take, look, request, account) for look in looks.values()])))


def take(look: Look, request: Request, account: Account) -> Seen:
    """Run one check. A timeout or a refusal becomes its finding."""

    def work() -> Any:
        seen = look.work()
        return seen.facts, [finding.to_json() for finding in seen.findings]

    try:
        facts, findings = bounded(work, timeout=request.timeout, account=account, env=service_env(request))
    except Overdue:
        return Seen(findings=[look.overdue])
    except Refusal as refusal:
        return Seen(findings=list(refusal.findings))
    return Seen(facts, [Finding.from_json(finding) for finding in findings])


def service_env(request: Request) -> dict[str, str | None]:
    """How a check's environment differs from the login's. None unsets a name."""
    unset = dict.fromkeys(LOGIN_ONLY if request.service else ())
    return {**unset, **{name: str(value) for name, value in request.env.items()}}


def side_by_side(jobs: Sequence[Callable[[], T]], width: int = WIDTH) -> list[T]:
    """The jobs' results in order. Lighter to import than concurrent.futures, which counts in a module."""
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    waiting = iter(list(enumerate(jobs)))

    def drain() -> None:
        for number, job in waiting:
            try:
                results[number] = job()
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=drain, daemon=True) for _ in jobs[:width]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(jobs))]


def is_mac() -> bool:
    return sys.platform == "darwin"


def read(path: Path) -> str:
    """A small file's text, or nothing where it cannot be read."""
    try:
        with open(path, "rb") as stream:  # in blocks: /proc/sys refuses a large read
            blocks = islice(iter(partial(stream.read, 1 << 16), b""), 256)
            return b"".join(blocks).decode("utf-8-sig", "replace")
    except OSError:
        return ""


def entries(folder: Path, prefix: str = "") -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if name.startswith(prefix)]
    except OSError:
        return []


def numbers(text: str) -> dict[str, int]:
    """The `name value` and `name: value` lines of a kernel file."""
    rows = (line.split() for line in text.splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def run(command: Sequence[str], *, stdin: str = "", **env: str) -> tuple[int, str, str]:
    """Exit status, output and errors. The check's time limit bounds it."""
    try:
        done = subprocess.run(
            command,
            input=stdin.encode(),
            capture_output=True,
            env={**os.environ, "LC_ALL": "C", **env},
            check=False,
        )
    except OSError as error:
        return 127, "", f"{command[0]}: {error.strerror}"
    return done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def run_once(command: Sequence[str], **env: str) -> tuple[int, str, str]:
    """As `run`, for a slow tool. A probe and a survey in one process share its answer."""
    if not is_only_looking():
        return run(command, **env)
    if (key := repr((command, env))) not in _answers:
        _answers[key] = run(command, **env)
    return _answers[key]


def quoted(text: str) -> str:
    """A tool's words, on one short line that is safe to print."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text[: QUOTE_LIMIT * 8]).split())
    return '"' + (line if len(line) <= QUOTE_LIMIT else line[:QUOTE_LIMIT] + "...") + '"'


def listed(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
