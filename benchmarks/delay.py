"""A proxy on loopback that stands for a slow link. It needs neither root nor the kernel's netem."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable

from tests.runtime.rig import Proxy


class Delay(Proxy):
    """`port` leads to `target`. Bytes take `there` seconds on the way to it, and `back` from it."""

    def __init__(self, target: int, there: float, back: float) -> None:
        self.there, self.back = there, back
        super().__init__(target)

    def carry(self, near: socket.socket, far: socket.socket) -> None:
        _spawn(_carry, near, far, lambda: self.there)
        _spawn(_carry, far, near, lambda: self.back)


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _carry(source: socket.socket, sink: socket.socket, delay: Callable[[], float]) -> None:
    """Reading goes on while earlier bytes wait, so the link's bandwidth is not limited."""
    under_way: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, data in iter(under_way.get, None):
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    _spawn(deliver)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            under_way.put((time.monotonic() + delay(), data))
    under_way.put(None)
