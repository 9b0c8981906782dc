"""A controller's port, and the connections that wait at it. The agent keeps both while controllers change.

Pending connections wait as descriptors in a socket pair, so they last as long as any process has that.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from .address import listen
from .files import write_json
from .findings import Refusal
from .layout import FORMAT, NUMBER, read_stored

VARIABLE = "FLODL_INTERNAL_PORT"
HOLD_LIMIT = 600.0  # seconds; OpenAI's clients give up then by themselves


@dataclass
class Port:
    pending: tuple[socket.socket, socket.socket]  # the way in, and the way out
    listener: socket.socket | None = None
    place: tuple[str, int] | None = None

    @classmethod
    def new(cls) -> Port:
        return cls(socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM))

    @classmethod
    def inherited(cls) -> Port | None:
        """What this process's parent, or its former self, has passed on."""
        if VARIABLE not in os.environ:
            return None
        told = json.loads(os.environ.pop(VARIABLE))
        way_in, way_out, *listener = sockets = [socket.socket(fileno=number) for number in told["sockets"]]
        for one in sockets:
            one.set_inheritable(False)
        return cls((way_in, way_out), next(iter(listener), None), told["place"] and tuple(told["place"]))

    def open(self, bind: str, port: int) -> socket.socket:
        if self.listener is None or self.place != (bind, port):
            self._stop_listening()
            self.listener, self.place = listen(bind, port), (bind, port)
            # Connections inherit this. asyncio does not set it on a socket that it is handed.
            self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self.listener

    def try_open(self, bind: str, port: int) -> None:
        """For the agent: its controller will meet the same obstacle, and say what it is."""
        with contextlib.suppress(Refusal):
            self.open(bind, port)

    @property
    def numbers(self) -> list[int]:
        return [one.fileno() for one in (*self.pending, self.listener) if one]

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps({"sockets": self.numbers, "place": self.place})}

    def close(self) -> None:
        self._stop_listening()
        for end in self.pending:
            end.close()

    def _stop_listening(self) -> None:
        if self.listener:
            self.listener.close()
        self.listener = self.place = None


@dataclass(frozen=True)
class HoldMarker:
    """A file that a controller writes as it stops for a deploy. While it is valid, the port stays open."""

    state_dir: Path

    @property
    def _file(self) -> Path:
        return self.state_dir / "hold.json"

    def write(self) -> None:
        with contextlib.suppress(OSError):
            write_json(self._file, {"format": FORMAT, "until": time.time() + HOLD_LIMIT})

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()

    @property
    def is_valid(self) -> bool:
        stored = read_stored(self._file, {"until": NUMBER}, any_format=True)
        return bool(stored and 0 < stored["until"] - time.time() <= HOLD_LIMIT)
