"""Connects its standard streams to one TCP address. It is the forced command of a tunnel's key.

    flodl-relay.py HOST:PORT

A key that may forward ports may also create Unix sockets, so a tunnel's key gets this instead.
It is copied alone to a far end, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading

COMMAND = "flodl-relay"  # what a client asks to run, with the address
OPEN, CLOSED = "flodl-relay: open", "flodl-relay: nothing listens"
PATIENCE = 20.0
BLOCK = 1 << 18


def send(stream: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while block := os.read(0, BLOCK):
            stream.sendall(block)
        stream.shutdown(socket.SHUT_WR)


def main(address: str) -> str | None:
    """Returns what went wrong."""
    if os.environ.get("SSH_ORIGINAL_COMMAND") != f"{COMMAND} {address}":
        return f"This key may only connect to {address}."
    host, _, port = address.rpartition(":")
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
