"""Requests between the hosts of one cohort, over mutual TLS, on the addresses that their ranks use.

A request is a line of JSON on a connection of its own. The answer is a series of lines: an empty one for
progress, a number before so many bytes, and last an object with the result or the refusal.
"""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import IO, Any

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.isolate import as_refusal
from flodl_modules.module_utils.base.tls import SERVER_NAME

from ...links.credentials import host_credentials
from ...process import log, spawn
from ...protocol import Message

Answer = Generator[bytes | None, None, Any]  # yields data, or None for progress, and returns the result
CONNECT_WAIT, HANDSHAKE_WAIT = 10.0, 30.0
MOST_CALLERS, LONGEST_LINE = 2048, 64 << 20


class Peers:
    """`key` is the controller's for this cohort alone. `hosts` has each one's name, IP address and port."""

    def __init__(
        self, key: str, hosts: Sequence[Sequence[Any]], stall: float, closed: threading.Event
    ) -> None:
        credentials = host_credentials(key)
        self._client, self._server = credentials.client_context(), credentials.server_context()
        self._hosts, self._stall, self._closed = hosts, max(stall, HANDSHAKE_WAIT), closed
        self._callers = threading.Semaphore(MOST_CALLERS)

    def serve(self, listener: socket.socket, handle: Callable[[Message], Answer]) -> None:
        listener.settimeout(0.5)
        with listener:
            while not self._closed.is_set():
                try:
                    connection = listener.accept()[0]
                    if self._callers.acquire(blocking=False):
                        spawn("copies", self._answer, connection, handle)
                except (OSError, RuntimeError):  # no caller, or no handle or thread for one
                    time.sleep(0.01)

    def _answer(self, connection: socket.socket, handle: Callable[[Message], Answer]) -> None:
        try:
            connection.settimeout(HANDSHAKE_WAIT)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._server.wrap_socket(connection, server_side=True) as secure:
                secure.settimeout(self._stall)
                with secure.makefile("rwb") as stream:
                    request = json.loads(stream.readline(LONGEST_LINE))
                    with contextlib.closing(handle(request)) as answer:
                        stream.write(_line(self._send(answer, stream)))
        except (OSError, ValueError):
            pass  # a stranger, or a peer that has gone
        except Exception:  # copies must never end the job
            log.exception("A request for checkpoints failed:")
        finally:
            self._callers.release()

    def _send(self, answer: Answer, stream: IO[bytes] | Any) -> Message:
        while not self._closed.is_set():
            try:
                block = next(answer)
            except StopIteration as end:
                return {"result": end.value}
            except (Refusal, OSError) as error:
                return {"refusal": as_refusal(error).to_json()}
            stream.write(b"%d\n%b" % (len(block), block) if block else b"\n")
            stream.flush()
        raise ConnectionAbortedError

    def ask(self, host: int, **request: Any) -> Generator[bytes, None, Any]:
        """Yields the answer's data, and returns its result."""
        name, ip, port = self._hosts[host]
        try:
            with socket.create_connection((ip, port), CONNECT_WAIT) as connection:
                connection.settimeout(self._stall)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._client.wrap_socket(connection, server_hostname=SERVER_NAME) as secure:
                    secure.sendall(_line(request))
                    with secure.makefile("rb") as stream:
                        while not (line := stream.readline(LONGEST_LINE)).startswith(b"{"):
                            if not line or self._closed.is_set():
                                raise ConnectionAbortedError("the connection closed")
                            if line.strip():
                                yield stream.read(int(line))
            reply = json.loads(line)
        except (OSError, ValueError) as error:
            cause = f"{name} does not answer at {ip}, port {port}: {getattr(error, 'strerror', 0) or error}."
            fix = "If it is up, open its ephemeral ports to the other hosts."
            raise refuse("checkpoint-peer-silent", cause, fix) from None
        if "refusal" in reply:
            found = Refusal.from_json(reply["refusal"]).findings[0]
            raise refuse(found.code, f"On {name}: {found.cause}", found.fix)
        return reply["result"]

    def call(self, host: int, **request: Any) -> Any:
        answer = self.ask(host, **request)
        while True:
            try:
                next(answer)
            except StopIteration as end:
                return end.value


def _line(value: Message) -> bytes:
    return json.dumps(value).encode() + b"\n"
