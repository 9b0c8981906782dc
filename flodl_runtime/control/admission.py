"""A controller's half of admission on /join: a hello, then a welcome or a refusal. TLS proves the token."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Generic

from fastapi import WebSocket

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..links.callers import HOST, Caller, caller_of
from ..protocol import HELLO_TIMEOUT, VERSION, Message, decode, encode, printable
from .config import CommonConfig
from .membership import CLOSED, M, Membership, exchange_messages

MAX_HELLO = 8 << 10
REDEPLOY = "Run `fdl-deploy up` without --limit, so that every host has the same plan."


def bad_hello(why: str) -> Refusal:
    return refuse("bad-hello", f"A connection to /join {why}.", "Only an agent should dial that route.")


def check_fields(node: Message, kinds: Mapping[str, type]) -> None:
    if any(type(node.get(key)) is not kind for key, kind in kinds.items()):
        raise bad_hello("sent an incomplete hello")


@dataclass(frozen=True)
class Admission(Generic[M]):
    """Serves /join for one workload."""

    config: CommonConfig
    membership: Membership[M]
    name_key: str  # the field of a hello that names its sender
    admit: Callable[[Message, str], Awaitable[M]]  # gets a hello's `node` and its IP; may raise a Refusal
    hear: Callable[[M, Message], None]
    open_admission: bool = False  # a host may come with no token, though not with a wrong one

    async def serve(self, socket: WebSocket) -> None:
        """Handle one connection, from its hello to its loss."""
        caller = caller_of(socket)
        name = caller.ip
        with contextlib.suppress(*CLOSED):
            await socket.accept()
            try:
                message = await _first_message(socket)
                name = printable(self._node(message)[self.name_key])
                self._check(name, message, caller)
                member = await self.admit(message["node"], caller.ip)
            except Refusal as refusal:
                self.membership.refusals.note(name, refusal, stranger=caller.role is None)
                await socket.send_text(encode("refused", refusal=refusal.to_json()))
            else:
                caller.is_member = True
                await exchange_messages(member, socket, encode("welcome"), self.hear, self.membership.remove)
            await socket.close()

    def _node(self, message: Message) -> Message:
        node = message.get("node")
        if not (
            message["type"] == "hello" and isinstance(node, dict) and type(node.get(self.name_key)) is str
        ):
            raise bad_hello("sent something other than a hello")
        return node

    def _check(self, name: str, message: Message, caller: Caller) -> None:
        """These refusals go to strangers too, so they tell nothing that state.json does not."""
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
