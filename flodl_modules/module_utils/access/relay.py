"""Connects its standard streams to one TCP address. It is the forced command of a tunnel's key.

    flodl-relay.py HOST:PORT

Asked to watch, it prints the launcher's state whenever that changes, so that an idle host need not ask.
A key that may forward ports may also create Unix sockets, so a tunnel's key gets this instead.
It is copied alone to a far end, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import threading
import time

COMMAND = "flodl-relay"  # what a client asks to run, with the address
OPEN, CLOSED = "flodl-relay: open", "flodl-relay: nothing listens"
PATIENCE = 20.0
BLOCK = 1 << 18
WATCH, STATE = "watch", "GET /state.json"
ANSWER_WAIT, WATCH_EVERY, LARGEST = 5.0, 0.5, 4 << 20


def connect(address: tuple[str, int]) -> socket.socket:
    host = address[0]
    name = host.encode() if host.isascii() else host  # text would load 1 MB of Unicode tables
    return socket.create_connection((name, address[1]), ANSWER_WAIT)  # type: ignore[arg-type]


def http_request(request: str) -> bytes:
    """`http.client` would load OpenSSL into an agent."""
    return f"{request} HTTP/1.1\r\nHost: launcher\r\nConnection: close\r\n\r\n".encode()


def exchange(stream: socket.socket, request: str) -> bytes:
    """Send one HTTP request and close the connection. Returns what has come of the reply."""
    reply, deadline = b"", time.monotonic() + ANSWER_WAIT
    with stream, contextlib.suppress(OSError):
        stream.sendall(http_request(request))
        for block in iter(lambda: stream.recv(1 << 14), b""):
            reply += block
            if len(reply) > LARGEST or time.monotonic() > deadline:
                break
    return reply


def ask(address: tuple[str, int], request: str) -> bytes:
    """The whole reply to one HTTP request, or nothing."""
    try:
        return exchange(connect(address), request)
    except (OSError, UnicodeError):
        return b""


def watch(address: tuple[str, int]) -> None:
    """Until standard input closes."""
    last = None
    with contextlib.suppress(OSError):
        while last is None or not select.select([0], [], [], WATCH_EVERY)[0]:
            reply = ask(address, STATE)
            if reply != last:
                print("state", reply.hex(), flush=True)
            last = reply


def send(stream: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while block := os.read(0, BLOCK):
            stream.sendall(block)
        stream.shutdown(socket.SHUT_WR)


def main(address: str) -> str | None:
    """Returns what went wrong."""
    asked, (host, _, port) = os.environ.get("SSH_ORIGINAL_COMMAND"), address.rpartition(":")
    if asked == f"{COMMAND} {address} {WATCH}":
        watch((host.strip("[]"), int(port)))
        return None
    if asked != f"{COMMAND} {address}":
        return f"This key may only connect to {address}."
    try:
        stream = socket.create_connection((host.strip("[]"), int(port)), PATIENCE)
    except ConnectionRefusedError:
        return CLOSED
    except OSError as error:
        return f"Cannot connect to {address}: {error}"
    print(OPEN, file=sys.stderr, flush=True)
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=send, args=[stream], daemon=True).start()
    with contextlib.suppress(OSError), open(1, "wb") as output:
        while block := stream.recv(BLOCK):
            output.write(block)
            output.flush()
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
