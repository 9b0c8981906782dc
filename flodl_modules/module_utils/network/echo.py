"""Full-size datagrams between spokes, which show that a direct path carries data."""

from __future__ import annotations

import contextlib
import socket
import threading

from .role import spawn

_HEADERS = 28  # IPv4 and UDP
_CALL, _REPLY = b"?", b"!"


class Echo:
    def __init__(self, address: str, port: int, mtu: int) -> None:
        self.address, self._port, self._size = address, port, mtu - _HEADERS
        self._heard: set[str] = set()
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, port))
        spawn(self._listen)

    def call(self, address: str) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendto(_CALL * self._size, socket.MSG_DONTWAIT, (address, self._port))

    def heard(self) -> set[str]:
        """Who has replied since the last time."""
        with self._lock:
            heard, self._heard = self._heard, set()
        return heard

    def _listen(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                data, sender = self._socket.recvfrom(1 << 16)
                if data.startswith(_CALL):
                    self._socket.sendto(_REPLY * len(data), socket.MSG_DONTWAIT, sender)
                else:
                    with self._lock:
                        self._heard.add(sender[0])
