"""Runs a fetch's or a build's commands, for as long as they make progress."""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping, Sequence

from ..base import commands
from ..base.diffs import hide_url_secrets
from ..base.files import size_of
from ..base.findings import Refusal, refuse
from ..base.processes import MARK, effort, end_all

LARGEST_LOG = 64 << 20
READ_BACK = 1 << 20
LONGEST_LINE = 500
# Less than these is what a loop that only waits and retries costs.
BUSY_SHARE = 0.05
BUSY_BYTES = 64 << 10
# The outer shell alone holds our pipe, so a daemon that the command leaves behind keeps nobody waiting.
_LOGGED = 'log=$1; shift; ("$@") >>"$log" 2>&1; exit $?'


def end_of(log: Path, size: int = READ_BACK) -> list[str]:
    """A log's last lines, each as a terminal would have left it."""
    try:
        with log.open("rb") as stream:
            stream.seek(max(0, size_of(log) - size))
            text = stream.read(size).decode(errors="replace")
    except FileNotFoundError:
        return []
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [line for line in lines if line]


def shown(lines: Sequence[str]) -> str:
    """The last of these lines, short and safe to print."""
    cut = (
        hide_url_secrets(line[: 4 * LONGEST_LINE])[:LONGEST_LINE] for line in lines[-commands.KEPT_LINES :]
    )
    return "\n".join("".join(char if char.isprintable() else " " for char in line) for line in cut)


@dataclass(frozen=True)
class Shell:
    stall: float
    log: Path | None = None
    mark: str = field(default_factory=lambda: secrets.token_hex(16))
    session: int | None = None  # set where this process leads a session that holds nothing else

    def note(self, text: str) -> None:
        if self.log:
            with self.log.open("a", encoding="utf-8", errors="replace") as stream:
                stream.write(hide_url_secrets(text) + "\n")

    def ask(self, what: str, command: Sequence[str], env: Mapping[str, str]) -> tuple[int, list[str]]:
        """Its exit status and all its lines."""
        lines: list[str] = []
        return self._watch(what, command, env, None, lines), lines

    def run(
        self, what: str, command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None
    ) -> tuple[int, list[str]]:
        """Its exit status and the end of the log, to which its output goes."""
        assert self.log
        self.log.touch()
        self.log.chmod(0o600)  # git and a build write URLs there as they are
        status = self._watch(what, ["/bin/sh", "-c", _LOGGED, "sh", str(self.log), *command], env, cwd, [])
        self._trim()
        return status, end_of(self.log)

    def _watch(
        self, what: str, command: Sequence[str], env: Mapping[str, str], cwd: Path | None, lines: list[str]
    ) -> int:
        marked = {**env, MARK: self.mark}
        try:
            return commands.run(
                command, stall=self.stall, env=marked, cwd=cwd, on_line=lines.append, pulse=self._pulse
            ).status
        except Refusal:
            end_all(self.mark, self.session)
            cause = f"{what} printed nothing and did no work for {self.stall:g} s, and was stopped."
            fix = "See what it waits for: a lock, the network or a disk. Or raise deploy.stall_timeout."
            log = shown(lines or (end_of(self.log) if self.log else []))
            raise refuse("stalled", cause, fix, log=log) from None

    def _trim(self) -> int:
        """Cut a log that has grown too large to its end. Returns the size that it had."""
        size = size_of(self.log) if self.log else 0
        if self.log and size > LARGEST_LOG:
            last = end_of(self.log)
            os.truncate(self.log, 0)
            self.note("\n".join(last))
        return size

    def _pulse(self) -> object:
        size = self._trim()
        seconds, written = effort(self.mark, self.session)
        return size, seconds // (BUSY_SHARE * self.stall), written // BUSY_BYTES
