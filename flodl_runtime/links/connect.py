"""A host's side of /join. No torch here, so that a refusal comes at once."""

from __future__ import annotations

import contextlib
import socket
import ssl
from collections.abc import Iterator

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection
from websockets.sync.client import connect as open_websocket

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.tls import SERVER_NAME, anonymous_context

from ..protocol import HELLO_TIMEOUT, MAX_MESSAGE, SILENCE_LIMIT, Message, decode, encode
from .credentials import host_credentials

BROKEN = (OSError, ValueError, EOFError, WebSocketException)  # what a connection that fails may raise


@contextlib.contextmanager
def connect(controller: tuple[str, int], token: str, node: Message) -> Iterator[ClientConnection]:
    """An admitted connection, on which both ends have proved the token. Open admission needs none."""
    context = host_credentials(token).client_context() if token else anonymous_context()
    try:
        connection = _open(controller, context, None if token else MAX_MESSAGE)
    except ssl.SSLCertVerificationError:
        raise _mismatch(controller, node) from None
    with connection:
        connection.send(encode("hello", node=node))
        _expect(decode(connection.recv(HELLO_TIMEOUT + SILENCE_LIMIT)), "welcome")
        yield connection


def _mismatch(controller: tuple[str, int], node: Message) -> Refusal:
    """Dial again with no token and only this host's name, so that the controller can log the refusal too."""
    name = {key: node[key] for key in ("version", "cluster", "addr", "host") if key in node}
    try:
        with _open(controller, anonymous_context(), MAX_MESSAGE) as connection:
            connection.send(encode("hello", node=name, token_differs=True))
            _expect(decode(connection.recv(HELLO_TIMEOUT)), "refused")
    except Refusal as refusal:
        return refusal
    except BROKEN:
        pass
    return refuse(
        "wrong-token",
        f"What answers at {join_address(*controller)} could not prove that it holds the cluster's token.",
        "Check that this is the cluster's controller, then run `fdl-deploy up` on every host.",
        permanent=True,
    )


def _open(controller: tuple[str, int], context: ssl.SSLContext, max_size: int | None) -> ClientConnection:
    stream = socket.create_connection(controller, HELLO_TIMEOUT)
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return open_websocket(
        f"wss://{join_address(*controller)}/join",
        sock=stream,
        ssl=context,
        server_hostname=SERVER_NAME,
        proxy=None,
        compression=None,
        open_timeout=HELLO_TIMEOUT,
        ping_interval=None,
        close_timeout=0.2,
        max_size=max_size,
    )


def _expect(message: Message, kind: str) -> None:
    if message["type"] == "refused":
        with contextlib.suppress(KeyError, TypeError):
            raise Refusal.from_json(message["refusal"])
    if message["type"] != kind:
        raise ValueError(f"it sent no {kind}")
