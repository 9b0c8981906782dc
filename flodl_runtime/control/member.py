"""A controller's connection to one admitted host or stage: its messages, its heartbeat and its loss."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import WebSocket, WebSocketDisconnect

from ..protocol import SILENCE_LIMIT, Message, decode, encode

CLOSED = (WebSocketDisconnect, OSError, RuntimeError)  # Starlette raises the last on a closed socket
_TICKS, _TICKS_PER_PING = 25, 5


class Member:
    """An admitted connection. Each workload adds what it knows of the process at the other end."""

    def __init__(self, name: str, instance: str) -> None:
        self.name = name  # unique among the members
        self.instance = instance  # tells its process from another of the same name
        self.heard = asyncio.Event()
        self.outbox: asyncio.Queue[str] = asyncio.Queue()
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def silence_limit(self) -> float:
        return SILENCE_LIMIT

    def send(self, kind: str, **fields: Any) -> None:
        """Never waits, so every member gets its messages in the same order and a slow one holds up nobody."""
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


M = TypeVar("M", bound=Member)


async def exchange_messages(
    member: M,
    socket: WebSocket,
    welcome: str,
    hear: Callable[[M, Message], None],
    remove: Callable[[M, str], None],
) -> None:
    """Read, write and ping until the member is gone. The welcome goes before anything queued."""
    works = (_read(member, socket, hear), _write(member, socket, welcome), _check_heartbeat(member))
    tasks = [asyncio.create_task(work) for work in works]
    why = "the controller failed"
    try:
        why = await member.gone
    finally:
        remove(member, why)
        for task in tasks:
            task.cancel()


async def _read(member: M, socket: WebSocket, hear: Callable[[M, Message], None]) -> None:
    try:
        while True:
            message = decode(await socket.receive_text())
            member.heard.set()
            hear(member, message)
    except CLOSED:
        member.drop("its connection closed")
    except (ValueError, LookupError, TypeError):
        member.drop("it sent a message that the controller cannot read")


async def _write(member: Member, socket: WebSocket, welcome: str) -> None:
    try:
        await socket.send_text(welcome)
        while True:
            await socket.send_text(await member.outbox.get())
    except CLOSED:
        member.drop("its connection closed")


async def _check_heartbeat(member: Member) -> None:
    """Counts ticks, not seconds, so that a pause of the controller's own costs no member."""
    silent, limit = 0.0, member.silence_limit
    for tick in itertools.count():
        if tick % _TICKS_PER_PING == 0:
            member.send("ping")
        member.heard.clear()
        pause = min(member.silence_limit, SILENCE_LIMIT) / _TICKS
        await asyncio.sleep(pause)
        silent, limit = 0.0 if member.heard.is_set() else silent + pause, member.silence_limit
        if silent > limit - 1.5 * pause:  # it fell silent up to a tick before the count began
            break
    member.drop(f"it was silent for {limit:g} s")
