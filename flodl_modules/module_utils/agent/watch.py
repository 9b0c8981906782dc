"""Follows the launcher's state at next to no cost."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import time

from .launcher import State, launcher_state, parse_state
from .tunnel import OPEN_WAIT, Way

POLL = 1.0
POLL_IF_LOGGED = 2.0  # the longest that still has a host admitted within 3 s


class Watch:
    """Asks once a second. Through a relay each question would start two programs, so there the relay asks."""

    def __init__(self, way: Way) -> None:
        self.way = way
        self._command = way.watch_command
        self._session: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._state: State | None = None
        self._due = 0.0

    def state(self) -> State | None:
        """At most one poll old. Refuses once the tunnel has closed."""
        if self._command:
            self._read_relay()
        if not self._command and time.monotonic() >= self._due:
            self.way.check()
            self._state = launcher_state(self.way.address)
            is_logged = self.way.is_forwarded and self._state is None
            self._due = time.monotonic() + (POLL_IF_LOGGED if is_logged else POLL)
        return self._state

    def reset(self) -> None:
        """Stop watching until the next `state`, which is then fresh."""
        if self._session:
            with self._session:
                self._session.kill()
        self._session, self._unread, self._due = None, b"", 0.0

    def _read_relay(self) -> None:
        wait = 0.0 if self._session else OPEN_WAIT
        if self._session is None:
            pipe = subprocess.PIPE
            self._session = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
            )
            self._state = None
        assert self._session.stdout
        output = self._session.stdout.fileno()
        while select.select([output], [], [], wait)[0]:
            block = os.read(output, 1 << 16)
            *lines, self._unread = (self._unread + block).split(b"\n")
            if not block:  # the tunnel has closed, which `check` will say, or the relay has ended
                self.reset()
                self._command = ()
                return
            for line in lines:
                if line.startswith(b"state "):
                    with contextlib.suppress(ValueError):  # a login's scripts may print too
                        self._state, wait = parse_state(bytes.fromhex(line[6:].decode())), 0.0
