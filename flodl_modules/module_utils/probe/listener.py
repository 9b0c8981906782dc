"""A short-lived process that answers the other hosts' calls, and makes this host's when told to.

It outlives the module that starts it, so the later steps cost one small ssh command each rather than a
module. Where the job needs no ephemeral port, it listens on one of the job's own. It holds the others only
while a peer tries them, and ends when told or at its deadline.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NoReturn, Sequence

from ..base.address import listen
from ..base.findings import Refusal
from ..base.looks import Seen
from ..base.mounts import remove_marker, sees_marker, write_marker
from ..base.records import Report
from ..base.request import Request
from .dial import BLOCK, Line, dial_all

MAX_CALLERS = 256
PROCESS_NAME = "flodl-probe"


def is_needed(report: Report) -> bool:
    """Behind a tunnel, with no shared folder, a host calls nobody and nobody looks for it."""
    network, checkpoints = report["network"] or {}, report["checkpoint_path"] or {}
    return bool(network.get("address") or report["ports"] or checkpoints.get("writable"))


def start_listener(report: Report, request: Request) -> Seen:
    address = (report["network"] or {}).get("address")
    checkpoints = report["checkpoint_path"] or {}
    shared = Path(checkpoints["path"]) if checkpoints.get("writable") else None
    ports = [port for port in report["ports"] if port["state"] == "free"]
    own = next((port for port in ports if (port["use"], port["address"]) == ("node", address)), None)
    listener = _Listener([port for port in ports if port is not own], shared, request.timeout)
    control = listen("127.0.0.1", 0)
    public = listen(address, own["port"] if own else 0) if address else None
    if ports and ports[0]["use"] == "controller" and not request.address:
        public = listen(ports[0]["address"], ports[0]["port"])  # the one port that a lone controller opens
    if listener.shared:
        write_marker(listener.shared, listener.key)
    if os.fork() == 0:
        listener.live(control, public, request.listen)
    contact = {
        "python": sys.executable,
        "key": listener.key,
        "port": public and public.getsockname()[1],
        "control_key": listener.control_key,
        "control_port": control.getsockname()[1],
    }
    return Seen({"listener": contact})


class _Listener:
    def __init__(self, ports: Sequence[Mapping[str, Any]], shared: Path | None, timeout: float) -> None:
        self.key, self.control_key = os.urandom(8).hex(), os.urandom(16).hex()
        self.ports, self.shared, self.timeout = ports, shared, timeout
        self.held: dict[int, socket.socket] = {}  # by position in `ports`
        self.holders = 0
        self.holding = threading.Lock()
        self.receiving = threading.Lock()

    def live(self, control: socket.socket, public: socket.socket | None, lifetime: float) -> NoReturn:
        try:
            os.setsid()
            os.chdir("/")
            with contextlib.suppress(OSError):
                Path("/proc/self/comm").write_text(PROCESS_NAME)
            keep = {0, 1, 2, control.fileno(), public.fileno() if public else 0}
            for descriptor in set(map(int, os.listdir("/dev/fd"))) - keep:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                signal.signal(number, lambda *_: self.end())
            _spawn(partial(self.accept, control, self.obey))
            if public:
                _spawn(partial(self.accept, public, self.answer))
            time.sleep(lifetime)
        finally:
            self.end()

    def end(self, farewell: Callable[[], None] = lambda: None) -> NoReturn:
        try:
            with self.holding:
                self.release()
            if self.shared:  # in a thread, as the mount may have died since
                _spawn(partial(remove_marker, self.shared, self.key)).join(self.timeout / 2)
            farewell()
        finally:
            os._exit(0)

    def accept(self, server: socket.socket, serve: Callable[[Line], None]) -> None:
        places = threading.Semaphore(MAX_CALLERS)

        def attend(connection: socket.socket) -> None:
            try:
                with contextlib.suppress(OSError, ValueError, LookupError), Line(
                    connection, self.timeout
                ) as line:
                    serve(line)
            finally:
                places.release()

        while places.acquire():
            try:
                _spawn(partial(attend, server.accept()[0]))
            except OSError as error:
                places.release()
                if server.fileno() < 0 or not isinstance(error, ConnectionAbortedError):
                    return

    def obey(self, line: Line) -> None:
        """An order from the control node, relayed over loopback."""
        if line.receive() != self.control_key:
            return
        order = json.loads(line.receive(1 << 24))
        if order["do"] == "stop":
            self.end(partial(line.send, "{}"))
        seen: list[str] = []
        markers = order["markers"] if self.shared else {}
        looking = _spawn(
            lambda: seen.extend(
                host for host, key in markers.items() if self.shared and sees_marker(self.shared, key)
            )
        )
        pairs = dial_all(order["peers"], self.timeout)
        looking.join(self.timeout)
        line.send(json.dumps({"pairs": pairs, "markers": list(seen)}))

    def answer(self, line: Line) -> None:
        """A peer's call. See `dial` for its side."""
        if line.receive() != self.key:
            return
        line.send(line.connection.getpeername()[0])
        with contextlib.ExitStack() as stack:
            while True:
                word = line.receive()
                if word == "time":
                    line.send(repr(time.time()))
                elif word == "echo":
                    line.send(line.receive(BLOCK))
                elif word == "hold":
                    line.send(json.dumps(stack.enter_context(self.hold())))
                    line.connection.settimeout(2 * self.timeout)
                elif word == "sink":
                    with self.receiving:  # one sender at a time, or they would share the link
                        line.send("go")
                        line.send(str(line.drain()))
                else:
                    return

    @contextlib.contextmanager
    def hold(self) -> Iterator[list[int]]:
        with self.holding:
            self.holders += 1
            for position, port in enumerate(self.ports):
                if position not in self.held:
                    with contextlib.suppress(Refusal):
                        self.held[position] = listen(port["address"], port["port"])
                        _spawn(partial(self.accept, self.held[position], self.greet))
            positions = list(self.held)
        try:
            yield positions
        finally:
            with self.holding:
                self.holders -= 1
                if not self.holders:
                    self.release()

    def greet(self, line: Line) -> None:
        if line.receive() == self.key:
            line.send(self.key)
            line.receive()  # the caller closes first, which leaves no TIME_WAIT on a job's port

    def release(self) -> None:
        while self.held:
            server = self.held.popitem()[1]
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept
            server.close()


def _spawn(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
