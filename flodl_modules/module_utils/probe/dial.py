"""This host's calls to the other hosts' listeners."""

from __future__ import annotations

import json
import socket
import time
from functools import partial
from typing import Any, Mapping, Sequence

from ..base.address import source_towards
from ..base.looks import WIDTH, side_by_side
from ..base.records import Pair

BLOCK = 16 << 10  # more than one jumbo frame, so that a path which drops full packets shows
PINGS = 3
CONNECT_WAIT = 4.0  # time for three SYNs
SPARE_WAIT = 0.25  # for a port that the job does not need
BANDWIDTH_SECONDS = 0.25


class Line:
    """A connection that carries lines of text."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        self.connection, self.reader = connection, connection.makefile("rb")

    def __enter__(self) -> Line:
        return self

    def __exit__(self, *_: object) -> None:
        self.reader.close()
        self.connection.close()

    def send(self, text: str) -> None:
        self.connection.sendall(text.encode() + b"\n")

    def receive(self, limit: int = 4096) -> str:
        data = self.reader.readline(limit + 1)
        if not data.endswith(b"\n"):
            raise ConnectionError("something other than that host's probe answered")
        return data[:-1].decode(errors="replace")

    def ask(self, text: str, limit: int = 4096) -> str:
        self.send(text)
        return self.receive(limit)

    def drain(self) -> int:
        """Count the bytes up to the sender's end."""
        return sum(map(len, iter(partial(self.reader.read1, 1 << 20), b"")))


def longest_dialling(peers: int, timeout: float) -> float:
    """Seconds after which `dial_all` is given up."""
    return (1 + peers // WIDTH) * (2 * timeout + CONNECT_WAIT) + min(peers, 32) * 4 * BANDWIDTH_SECONDS


def dial_all(peers: Sequence[Mapping[str, Any]], timeout: float) -> list[Pair]:
    """`order_for`, on the control node, says what a peer is."""
    pairs = side_by_side([partial(_dial, peer, timeout) for peer in peers])
    for peer, pair in zip(peers, pairs):
        if peer["bandwidth"] and not pair["faults"] and pair["clock_offset_s"] is not None:
            try:
                pair["mbps"] = _bandwidth(peer, timeout)
            except (OSError, ValueError) as error:
                pair["faults"].append(_fault("stalled", peer, error))
    return pairs


def _connect(place: Mapping[str, Any], timeout: float, wait: float = CONNECT_WAIT) -> Line:
    return Line(socket.create_connection((place["address"], place["port"]), min(wait, timeout)), timeout)


def _fault(kind: str, place: Mapping[str, Any], error: Exception) -> dict[str, Any]:
    if isinstance(error, socket.gaierror):
        kind = "unresolved"
    said = getattr(error, "strerror", None) or str(error)
    return {"kind": kind, "address": place["address"], "port": place["port"], "error": said}


def _dial(peer: Mapping[str, Any], timeout: float) -> Pair:
    pair: Pair = {
        "to": peer["host"],
        "address": peer["address"],
        "source": source_towards(peer["address"]),
        "rtt_ms": None,
        "clock_offset_s": None,
        "mbps": None,
        "faults": [],
    }
    kind, wait = peer["listens_on"], CONNECT_WAIT
    for stage in peer["stages"]:  # a running one tells a stranger nothing, but takes the connection
        start = time.perf_counter()
        try:
            with _connect(stage, timeout):
                pair["rtt_ms"] = round((time.perf_counter() - start) * 1000, 3)
        except OSError as error:
            return {**pair, "faults": [_fault("port", stage, error)]}
    if kind == "spare":
        wait = min(wait, SPARE_WAIT + 3 * (pair["rtt_ms"] or 0) / 1000)
    try:
        with _connect(peer, timeout, wait) as line:
            pair["source"] = line.ask(peer["key"])
            kind = "stalled"
            pair["rtt_ms"], pair["clock_offset_s"] = min(_ping(line) for _ in range(PINGS))
            line.ask("echo\n" + "." * BLOCK, BLOCK)
            if peer["ports"]:
                held = json.loads(line.ask("hold"))
                tries = [
                    partial(_try_port, port, peer["key"], timeout)
                    if position in held
                    else partial(_fault, "taken", port, OSError("another program has taken it"))
                    for position, port in enumerate(peer["ports"])
                ]
                pair["faults"] += filter(None, side_by_side(tries))
    except (OSError, ValueError) as error:
        if kind != "spare":
            pair["faults"].append(_fault(kind, peer, error))
    return pair


def _ping(line: Line) -> tuple[float, float]:
    """The round trip in ms, and how far the peer's clock is ahead of ours."""
    start = time.perf_counter()
    theirs = float(line.ask("time"))
    trip = time.perf_counter() - start
    return round(trip * 1000, 3), round(theirs - (time.time() - trip / 2), 4)


def _try_port(port: Mapping[str, Any], key: str, timeout: float) -> dict[str, Any] | None:
    try:
        with _connect(port, timeout) as line:
            if line.ask(key) != key:
                raise ConnectionError("something other than that host's probe answered")
    except (OSError, ValueError) as error:
        return _fault("port", port, error)
    return None


def _bandwidth(peer: Mapping[str, Any], timeout: float) -> float:
    block = bytes(1 << 16)
    with _connect(peer, timeout + 32 * BANDWIDTH_SECONDS) as line:
        line.ask(peer["key"])
        line.ask("sink")
        start = time.perf_counter()
        while time.perf_counter() - start < BANDWIDTH_SECONDS:
            line.connection.sendall(block)
        line.connection.shutdown(socket.SHUT_WR)
        return round(int(line.receive()) * 8 / (time.perf_counter() - start) / 1e6, 1)
