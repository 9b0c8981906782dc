"""A controller's half of the handshake on /join: a challenge, a hello that proves the token, a welcome."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import WebSocket

from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.module_utils.proof import new_nonce, prove, verify

from .peer import CLOSED, Peer, converse
from .protocol import HELLO_TIMEOUT, VERSION, Message, decode, encode, printable

MAX_HELLO = 8 << 10
REDEPLOY = "Run `fdl-deploy up` without --limit, so that every host has the same plan."

P = TypeVar("P", bound=Peer)


def bad_hello(why: str) -> Refusal:
    return refuse("bad-hello", f"A connection to /join {why}.", "Only an agent should dial that route.")


def check_fields(node: Message, kinds: Mapping[str, type]) -> None:
    if any(type(node.get(key)) is not kind for key, kind in kinds.items()):
        raise bad_hello("sent an incomplete hello")


@dataclass(frozen=True)
class Door:
    cluster: str
    port: int
    token: str = field(repr=False)
    name_key: str  # the field of a hello that names its sender
    open_admission: bool = False  # a host may come with no token, though not with a wrong one

    async def serve(
        self,
        socket: WebSocket,
        *,
        admit: Callable[[Message, str], Awaitable[P]],
        refused: Callable[[str, Refusal], None],
        hear: Callable[[P, Message], None],
        remove: Callable[[P, str], None],
    ) -> None:
        """One connection, from its challenge to its loss.

        `admit` gets a proven hello's `node` and the IP that it came from, and may raise a Refusal.
        """
        challenge, name = new_nonce(), socket.client.host if socket.client else "unknown"
        origin = name.removeprefix("::ffff:")
        with contextlib.suppress(*CLOSED):
            await socket.accept()
            await socket.send_text(encode("challenge", nonce=challenge))
            try:
                message = await _first_message(socket)
                name = printable(self._node(message)[self.name_key])
                token = self._proved_token(name, challenge, message)
                peer = await admit(message["node"], origin)
            except Refusal as refusal:
                refused(name, refusal)
                await socket.send_text(encode("refused", refusal=refusal.to_json()))
            else:
                proof = prove(token, "controller", challenge, message.get("nonce"))
                await converse(peer, socket, encode("welcome", proof=proof), hear, remove)
            await socket.close()

    def _node(self, message: Message) -> Message:
        node = message.get("node")
        if message["type"] != "hello" or not isinstance(node, dict):
            raise bad_hello("sent something other than a hello")
        if not isinstance(node.get(self.name_key), str):
            raise bad_hello("sent something other than a hello")
        return node

    def _proved_token(self, name: str, challenge: str, message: Message) -> str:
        """Until the token is proved, a refusal tells nothing that state.json does not."""
        node = message["node"]
        if node.get("version") != VERSION:
            theirs = printable(node.get("version"))
            cause = f"{name} speaks protocol version {theirs}, the controller {VERSION}."
            raise refuse("wrong-version", cause, REDEPLOY, permanent=True)
        if node.get("cluster") != self.cluster:
            raise refuse(
                "wrong-cluster",
                f"{name} belongs to cluster {printable(node.get('cluster'))}, "
                f"but port {self.port} is the controller of {self.cluster}.",
                "Give each cluster its own deploy.port.",
                permanent=True,
            )
        if message.get("challenge", challenge) != challenge:
            cause = f"A hello in the name of {name} answers another connection's challenge."
            raise refuse("replayed-hello", cause, "Find out who records and repeats this network's traffic.")
        for token in (self.token, *[""] * self.open_admission):
            if verify(message.get("proof"), token, "node", challenge, message.get("nonce"), node):
                return token
        raise refuse(
            "wrong-token",
            f"{name} has a different token from the controller of {self.cluster}.",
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
