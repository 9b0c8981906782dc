"""A host's half of the handshake on /join. No torch here, so that a refusal comes at once."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator

from websockets.sync.client import ClientConnection, connect

from flodl_modules.module_utils.address import join_address
from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.module_utils.proof import new_nonce, prove, verify

from .protocol import HELLO_TIMEOUT, MAX_MESSAGE, SILENCE_LIMIT, Message, decode, encode


@contextlib.contextmanager
def knock(controller: tuple[str, int], token: str, node: Message) -> Iterator[ClientConnection]:
    """A connection on which both ends have proved the token. With open admission that may be empty."""
    place = join_address(*controller)
    with socket.create_connection(controller, HELLO_TIMEOUT) as stream, _open(stream, place) as connection:
        challenge = _expect(decode(connection.recv(HELLO_TIMEOUT)), "challenge").get("nonce")
        nonce = new_nonce()
        proof = prove(token, "node", challenge, nonce, node)
        connection.send(encode("hello", node=node, challenge=challenge, nonce=nonce, proof=proof))
        welcome = _expect(decode(connection.recv(HELLO_TIMEOUT + SILENCE_LIMIT)), "welcome")
        if not verify(welcome.get("proof"), token, "controller", challenge, nonce):
            raise refuse(
                "wrong-token",
                f"What answers at {place} could not prove that it holds the cluster's token.",
                "Check that this is the cluster's controller, then run `fdl-deploy up` on every host.",
                permanent=True,
            )
        yield connection


def _open(stream: socket.socket, place: str) -> ClientConnection:
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connect(
        f"ws://{place}/join",
        sock=stream,
        proxy=None,
        compression=None,
        open_timeout=HELLO_TIMEOUT,
        ping_interval=None,
        close_timeout=0.2,
        max_size=MAX_MESSAGE,
    )


def _expect(message: Message, kind: str) -> Message:
    if message["type"] == "refused":
        with contextlib.suppress(KeyError, TypeError):
            raise Refusal.from_json(message["refusal"])
    if message["type"] != kind:
        raise ValueError(f"it sent no {kind}")
    return message
