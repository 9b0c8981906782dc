"""The hosts or stages that a controller has admitted, and its connection to each."""

from __future__ import annotations

import asyncio
import collections
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from fastapi import WebSocket, WebSocketDisconnect

from flodl_modules.module_utils.base.findings import Finding, Refusal

from ..process import log
from ..protocol import SILENCE_LIMIT, Message, decode, encode

CLOSED = (WebSocketDisconnect, OSError, RuntimeError)  # Starlette raises the last on a closed socket
_TICKS, _TICKS_PER_PING = 25, 5
INCUMBENT_TIMEOUT = 2.0
KEPT = 8
STRANGERS_A_MINUTE = 10  # in the log, which they could otherwise flush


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


class Refusals:
    """The last few refusals, for the log and /state.json."""

    def __init__(self) -> None:
        self._entries: collections.deque[dict[str, str]] = collections.deque(maxlen=KEPT)
        self._strangers: collections.deque[float] = collections.deque(maxlen=STRANGERS_A_MINUTE)

    def __iter__(self) -> Iterator[dict[str, str]]:
        return iter(self._entries)

    def note(self, addr: str, refusal: Refusal, *, stranger: bool = False) -> None:
        """A host that goes on dialling is logged once."""
        finding = refusal.findings[0]
        entry = {"addr": addr, "code": finding.code, "cause": finding.cause}
        if entry not in self._entries:
            self._entries.append(entry)
            if not stranger or self._may_log_stranger():
                log.warning("Refused %s: %s [%s]", addr, finding.cause, finding.code)

    def _may_log_stranger(self) -> bool:
        now = time.monotonic()
        if len(self._strangers) == STRANGERS_A_MINUTE and now - self._strangers[0] < 60:
            return False
        self._strangers.append(now)
        return True

    def forget(self, addr: str) -> None:
        for entry in [entry for entry in self._entries if entry["addr"] == addr]:
            self._entries.remove(entry)


class Membership(Generic[M]):
    """The connected members by name, in the order of their admission."""

    def __init__(self, limit: int, full: Finding, on_loss: Callable[[M, str], None]) -> None:
        """`full` is the refusal for one more than `limit`. `on_loss` gets each member that goes, and why."""
        self.connected: dict[str, M] = {}
        self.refusals = Refusals()
        self._limit, self._full, self._on_loss = limit, full, on_loss

    async def claim(
        self,
        name: str,
        instance: str,
        duplicate: Callable[[M], Refusal],
        has_reservation: Callable[[], bool] = lambda: False,
    ) -> None:
        """Free a name for a newcomer, or refuse it. A member that still answers keeps its name.

        A newcomer with a reservation is exempt from the limit. `has_reservation` may raise a Refusal, so it
        is asked before any member is dropped.
        """
        while (present := self.connected.get(name)) is not None:
            if present.instance != instance and await present.answers(INCUMBENT_TIMEOUT):
                raise duplicate(present)
            has_reservation()
            self.remove(present, "it dialled again")
        if not has_reservation() and len(self.connected) >= self._limit:
            raise Refusal([self._full])

    def remove(self, member: M, why: str) -> None:
        member.drop(why)
        if self.connected.get(member.name) is member:
            del self.connected[member.name]
            self._on_loss(member, why)
