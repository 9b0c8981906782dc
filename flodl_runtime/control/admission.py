"""A controller's side of /join: a hello, a welcome or a refusal, and then messages and pings.

TLS has already proved the token.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic

from fastapi import WebSocket, WebSocketDisconnect

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..links.callers import HOST, Caller, caller_of
from ..protocol import HELLO_TIMEOUT, SILENCE_LIMIT, VERSION, Message, decode, encode, printable
from .config import CommonConfig
from .membership import M, Member, Refusals

MAX_HELLO = 8 << 10
REDEPLOY = "Run `fdl-deploy up` without --limit, so that every host has the same plan."
_CLOSED = (WebSocketDisconnect, OSError, RuntimeError)  # Starlette raises the last on a closed socket
_TICKS, _TICKS_PER_PING = 25, 5


def bad_hello(why: str) -> Refusal:
    return refuse("bad-hello", f"A connection to /join {why}.", "Only an agent should dial that route.")


@dataclass(frozen=True)
class Admission(Generic[M]):
    """Serves /join for one workload."""

    config: CommonConfig
    refusals: Refusals
    name_key: str  # the field of a hello that names its sender
    admit: Callable[[Message, str], Awaitable[M]]  # gets a hello's `node` and its IP; may raise a Refusal
    hear: Callable[[M, Message], None]
    remove: Callable[[M, str], None]  # gets a member whose connection has ended, and why
    open_admission: bool = False  # a host may come with no token, though not with a wrong one

    async def serve(self, socket: WebSocket) -> None:
        """Handle one connection, from its hello to its loss."""
        caller = caller_of(socket)
        name = caller.ip
        with contextlib.suppress(*_CLOSED):
            await socket.accept()
            try:
                message = await _first_message(socket)
                name = printable(self._node(message)[self.name_key])
                self._check(name, message, caller)
                member = await self.admit(message["node"], caller.ip)
            except Refusal as refusal:
                self.refusals.note(name, refusal, stranger=caller.role is None)
                await socket.send_text(encode("refused", refusal=refusal.to_json()))
            else:
                caller.is_member = True
                await self._exchange_messages(member, socket)
            await socket.close()

    def _node(self, message: Message) -> Message:
        node = message.get("node")
        if not (
            message["type"] == "hello" and isinstance(node, dict) and type(node.get(self.name_key)) is str
        ):
            raise bad_hello("sent something other than a hello")
        return node

    def _check(self, name: str, message: Message, caller: Caller) -> None:
        """Check version, cluster and token. Strangers see these refusals, so they hold only public facts."""
        node = message["node"]
        if node.get("version") != VERSION:
            theirs = printable(node.get("version"))
            cause = f"{name} speaks protocol version {theirs}, the controller {VERSION}."
            raise refuse("wrong-version", cause, REDEPLOY, permanent=True)
        if node.get("cluster") != self.config.cluster:
            raise refuse(
                "wrong-cluster",
                f"{name} belongs to cluster {printable(node.get('cluster'))}, "
                f"but port {self.config.port} is the controller of {self.config.cluster}.",
                "Give each cluster its own deploy.port.",
                permanent=True,
            )
        if caller.role == HOST or (self.open_admission and not message.get("token_differs")):
            return
        raise refuse(
            "wrong-token",
            f"{name} has a different token from the controller of {self.config.cluster}.",
            "Run `fdl-deploy up` without --limit, so that every host has the same token.",
            permanent=True,
        )

    async def _exchange_messages(self, member: M, socket: WebSocket) -> None:
        """Read, write and ping until the member is gone."""
        works = (self._read(member, socket), _write(member, socket), _check_heartbeat(member))
        tasks = [asyncio.create_task(work) for work in works]
        why = "the controller failed"
        try:
            why = await member.gone
        finally:
            self.remove(member, why)
            for task in tasks:
                task.cancel()

    async def _read(self, member: M, socket: WebSocket) -> None:
        try:
            while True:
                message = decode(await socket.receive_text())
                member.heard.set()
                self.hear(member, message)
        except _CLOSED:
            member.drop("its connection closed")
        except (ValueError, LookupError, TypeError):
            member.drop("it sent a message that the controller cannot read")


async def _first_message(socket: WebSocket) -> Message:
    try:
        text = await asyncio.wait_for(socket.receive_text(), HELLO_TIMEOUT)
        if len(text) > MAX_HELLO or text.count("[") + text.count("{") > 64:
            raise bad_hello(f"sent a hello of over {MAX_HELLO >> 10} KiB or 64 parts")
        return decode(text)
    except asyncio.TimeoutError:
        raise bad_hello(f"sent no hello in {HELLO_TIMEOUT:g} s") from None
    except (ValueError, KeyError, TypeError):
        raise bad_hello("sent something other than a hello") from None


async def _write(member: Member, socket: WebSocket) -> None:
    try:
        await socket.send_text(encode("welcome"))  # before anything that is queued
        while True:
            await socket.send_text(await member.outbox.get())
    except _CLOSED:
        member.drop("its connection closed")


async def _check_heartbeat(member: Member) -> None:
    """Counts ticks, not seconds, so that a pause of the controller's own costs no member."""
    silent = 0.0
    for tick in itertools.count():
        if tick % _TICKS_PER_PING == 0:
            member.send("ping")
        member.heard.clear()
        pause = min(member.silence_limit, SILENCE_LIMIT) / _TICKS
        await asyncio.sleep(pause)
        silent = 0.0 if member.heard.is_set() else silent + pause
        if silent > member.silence_limit - 1.5 * pause:  # it fell silent up to a tick before the count began
            break
    member.drop(f"it was silent for {member.silence_limit:g} s")
