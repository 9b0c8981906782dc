"""Holds a cluster's lock on a host for as long as its input keeps coming. It runs as `python3 -c`.

The lock is a name in Linux's abstract socket namespace: it is no file, it is the same for every user, and the
kernel frees it with its process. Whoever finds it taken connects, and is told by whom.

Its input is one line of JSON, then the words take, drop and beat. It answers `ready`, and each take with
`taken`, or `held` and the holder's label.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import socket
import time


def take(address: str) -> socket.socket | str:
    """The lock, or the label of its holder."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(address)
        lock.listen(16)
        return lock
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    with lock, contextlib.suppress(OSError):
        lock.settimeout(2)
        lock.connect(address)
        return lock.recv(500).decode(errors="replace")
    return ""


def hold() -> None:
    lock: socket.socket | None = None
    order, unread = None, b""
    deadline = time.monotonic() + 60
    while (left := deadline - time.monotonic()) > 0:
        ready = select.select([0, *([lock.fileno()] if lock else [])], [], [], left)[0]
        if lock and order and lock.fileno() in ready:
            with contextlib.suppress(OSError), lock.accept()[0] as caller:
                caller.sendall(order["label"].encode())
        if 0 not in ready:
            continue
        if not (block := os.read(0, 4096)):
            return
        *lines, unread = (unread + block).split(b"\n")
        for line in lines:
            if order is None:
                order = json.loads(line)
                print("\nflodl-lock ready", flush=True)
            elif line == b"take":
                found = lock or take("\0" + order["name"])
                lock = None if isinstance(found, str) else found
                print("flodl-lock", "taken" if lock else f"held {json.dumps(found)}", flush=True)
            elif line == b"drop" and lock:
                lock.close()
                lock = None
            deadline = time.monotonic() + order["silence"]


if __name__ == "__main__":
    hold()
