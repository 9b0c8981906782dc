"""One request to the hub and its reply, as lines of JSON.

Both ends prove the secret, although WireGuard carries them: any user of either host can open these sockets.
"""

from __future__ import annotations

import contextlib
import json
import socket
import time
from typing import Any, Callable

from ..base.findings import Refusal, refuse
from ..base.proof import new_nonce, prove, verify
from .settings import FORMAT

TIME_LIMIT = 6.0  # for each line; time for a second handshake
MAX_REQUEST = 4096
MAX_REPLY = 1 << 20


def _send(stream: socket.socket, **message: Any) -> None:
    stream.settimeout(TIME_LIMIT)
    stream.sendall(json.dumps({"format": FORMAT, **message}).encode() + b"\n")


def _receive(stream: socket.socket, limit: int) -> dict[str, Any]:
    line, deadline = b"", time.monotonic() + TIME_LIMIT
    while not line.endswith(b"\n"):
        stream.settimeout(max(deadline - time.monotonic(), 0.001))
        block = stream.recv(min(1 << 16, limit - len(line)))
        if not block:
            raise ConnectionError("the message broke off, or is too long")
        line += block
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict) and message.get("format") == FORMAT:
            return message
    raise ConnectionError("the other end is not a network service of this version")


def _other_token() -> Refusal:
    cause = "This host and the controller's host hold different tokens."
    return refuse("wrong-token", cause, "Deploy both with the cluster's token.")


def ask(stream: socket.socket, secret: str, request: Any) -> Any:
    challenge, nonce = _receive(stream, MAX_REQUEST).get("nonce"), new_nonce()
    _send(stream, request=request, nonce=nonce, proof=prove(secret, "spoke", challenge, nonce, request))
    message = _receive(stream, MAX_REPLY)
    reply: Any = message.get("reply")
    if not verify(message.get("proof"), secret, "hub", challenge, nonce, reply):
        raise _other_token()
    if "refusal" in reply:
        raise Refusal.from_json(reply["refusal"])
    return reply


def answer(stream: socket.socket, secret: str, serve: Callable[[Any], Any]) -> None:
    challenge = new_nonce()
    _send(stream, nonce=challenge)
    message = _receive(stream, MAX_REQUEST)
    nonce, request = message.get("nonce"), message.get("request")
    if not verify(message.get("proof"), secret, "spoke", challenge, nonce, request):
        _send(stream)
        raise _other_token()
    try:
        reply = serve(request)
    except Refusal as refusal:
        reply = {"refusal": refusal.to_json()}
    _send(stream, reply=reply, proof=prove(secret, "hub", challenge, nonce, reply))
