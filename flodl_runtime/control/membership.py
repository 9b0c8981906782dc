"""The hosts or stages that a controller has admitted, and those that it has lately refused."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from flodl_modules.module_utils.base.findings import Finding, Refusal

from ..process import LogLimit, log
from ..protocol import SILENCE_LIMIT, encode
from .gpu_faults import GpuFaults

INCUMBENT_TIMEOUT = 2.0  # for a member to answer a ping, when a newcomer claims its name
REFUSALS_KEPT = 8
STRANGERS_A_MINUTE = 10  # lines in the log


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
        """Ping it, and say whether any message comes in so many seconds."""
        self.heard.clear()
        self.send("ping")
        hearing = asyncio.ensure_future(self.heard.wait())
        either: list[asyncio.Future[Any]] = [hearing, self.gone]
        await asyncio.wait(either, timeout=within, return_when=asyncio.FIRST_COMPLETED)
        was_heard = hearing.done()  # not `heard`, which the heartbeat's check may have cleared again
        hearing.cancel()
        return was_heard and not self.gone.done()


M = TypeVar("M", bound=Member)


class Membership(Generic[M]):
    """The connected members by name, in the order of their admission."""

    def __init__(self, limit: int, full: Finding, on_loss: Callable[[M, str], None]) -> None:
        """`full` is the refusal for one more than `limit`. `on_loss` gets each member that goes, and why."""
        self.connected: dict[str, M] = {}
        self.refusals = Refusals()
        self.gpu_faults = GpuFaults()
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


class Refusals:
    """The last few refusals, for the log and /state.json."""

    def __init__(self) -> None:
        self._entries: collections.deque[dict[str, str]] = collections.deque(maxlen=REFUSALS_KEPT)
        self._strangers = LogLimit(STRANGERS_A_MINUTE, "refusals of hosts without the token")

    def __iter__(self) -> Iterator[dict[str, str]]:
        return iter(self._entries)

    def note(self, addr: str, refusal: Refusal, *, stranger: bool = False) -> None:
        """A host that goes on dialling is logged once."""
        finding = refusal.findings[0]
        entry = {"addr": addr, "code": finding.code, "cause": finding.cause}
        if entry not in self._entries:
            self._entries.append(entry)
            if not stranger or self._strangers.allows():
                log.warning("Refused %s: %s [%s]", addr, finding.cause, finding.code)

    def forget(self, addr: str) -> None:
        self._entries = collections.deque((one for one in self if one["addr"] != addr), REFUSALS_KEPT)
