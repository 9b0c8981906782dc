"""An admitted connection, as a controller holds it: its messages, its pulse and its end."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import WebSocket, WebSocketDisconnect

from ..protocol import SILENCE_LIMIT, Message, decode, encode

CLOSED = (WebSocketDisconnect, OSError, RuntimeError)  # Starlette raises the last on a closed socket
_TICKS, _TICKS_PER_PING = 25, 5


class Peer:
    def __init__(self) -> None:
        self.heard = asyncio.Event()
        self.outbox: asyncio.Queue[str] = asyncio.Queue()
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def silence_limit(self) -> float:
        return SILENCE_LIMIT

    def send(self, kind: str, **fields: Any) -> None:
        """Never waits, so every peer gets its messages in the same order and a slow one holds up nobody."""
        self.outbox.put_nowait(encode(kind, **fields))

    def drop(self, why: str) -> None:
        if not self.gone.done():
            self.gone.set_result(why)

    async def answers(self, within: float) -> bool:
        self.heard.clear()
        self.send("ping")
        hearing = asyncio.ensure_future(self.heard.wait())
        either: list[asyncio.Future[Any]] = [hearing, self.gone]
        await asyncio.wait(either, timeout=within, return_when=asyncio.FIRST_COMPLETED)
        hearing.cancel()
        return self.heard.is_set() and not self.gone.done()


P = TypeVar("P", bound=Peer)


async def converse(
    peer: P,
    socket: WebSocket,
    welcome: str,
    hear: Callable[[P, Message], None],
    remove: Callable[[P, str], None],
) -> None:
    """Until the peer is gone. The welcome goes first, whatever its admission has queued."""
    works = (_read(peer, socket, hear), _write(peer, socket, welcome), _check_pulse(peer))
    tasks = [asyncio.create_task(work) for work in works]
    why = "the controller failed"
    try:
        why = await peer.gone
    finally:
        remove(peer, why)
        for task in tasks:
            task.cancel()


async def _read(peer: P, socket: WebSocket, hear: Callable[[P, Message], None]) -> None:
    try:
        while True:
            message = decode(await socket.receive_text())
            peer.heard.set()
            hear(peer, message)
    except CLOSED:
        peer.drop("its connection closed")
    except (ValueError, LookupError, TypeError):
        peer.drop("it sent a message that the controller cannot read")


async def _write(peer: Peer, socket: WebSocket, welcome: str) -> None:
    try:
        await socket.send_text(welcome)
        while True:
            await socket.send_text(await peer.outbox.get())
    except CLOSED:
        peer.drop("its connection closed")


async def _check_pulse(peer: Peer) -> None:
    """Counts ticks, not seconds, so that a pause of the controller's own costs no peer."""
    silent, limit = 0.0, peer.silence_limit
    for tick in itertools.count():
        if tick % _TICKS_PER_PING == 0:
            peer.send("ping")
        peer.heard.clear()
        pause = min(peer.silence_limit, SILENCE_LIMIT) / _TICKS
        await asyncio.sleep(pause)
        silent, limit = 0.0 if peer.heard.is_set() else silent + pause, peer.silence_limit
        if silent > limit - 1.5 * pause:  # it fell silent up to a tick before the count began
            break
    peer.drop(f"it was silent for {limit:g} s")
