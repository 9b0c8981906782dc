"""The /join route: one node's connection, from its challenge to its loss."""

from __future__ import annotations

import asyncio
import contextlib

from fastapi import WebSocket, WebSocketDisconnect

from flodl_modules.module_utils.findings import Refusal
from flodl_modules.module_utils.proof import new_nonce, prove

from ..protocol import HELLO_TIMEOUT, PING_INTERVAL, Message, decode, encode
from .admission import bad_hello, check_hello, claimed_addr
from .cluster import Cluster
from .member import Member

MAX_HELLO = 8 << 10
_CLOSED = (WebSocketDisconnect, OSError, RuntimeError)  # Starlette raises the last on a closed socket


async def serve_node(cluster: Cluster, socket: WebSocket) -> None:
    with contextlib.suppress(*_CLOSED):
        await socket.accept()
        member = await _handshake(cluster, socket)
        if member:
            await _converse(cluster, member, socket)
        await socket.close()


async def _handshake(cluster: Cluster, socket: WebSocket) -> Member | None:
    challenge, addr = new_nonce(), None
    await socket.send_text(encode("challenge", nonce=challenge))
    try:
        message = await _first_message(socket)
        addr = claimed_addr(message)
        member = await cluster.admit(check_hello(cluster.config, challenge, message))
    except Refusal as refusal:
        cluster.note_refusal(addr or (socket.client.host if socket.client else "unknown"), refusal)
        await socket.send_text(encode("refused", refusal=refusal.to_json()))
        return None
    member.send("welcome", proof=prove(cluster.config.token, "controller", challenge, message.get("nonce")))
    return member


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


async def _converse(cluster: Cluster, member: Member, socket: WebSocket) -> None:
    tasks = [
        asyncio.create_task(work)
        for work in (_read(cluster, member, socket), _write(member, socket), _check_pulse(member))
    ]
    why = "the controller failed"
    try:
        why = await member.gone
    finally:
        cluster.remove(member, why)
        for task in tasks:
            task.cancel()


async def _read(cluster: Cluster, member: Member, socket: WebSocket) -> None:
    try:
        while True:
            cluster.hear(member, decode(await socket.receive_text()))
    except _CLOSED:
        member.drop("its connection closed")
    except (ValueError, LookupError, TypeError):
        member.drop("it sent a message that the controller cannot read")


async def _write(member: Member, socket: WebSocket) -> None:
    try:
        while True:
            await socket.send_text(await member.outbox.get())
    except _CLOSED:
        member.drop("its connection closed")


async def _check_pulse(member: Member) -> None:
    """Counts unanswered pings, not seconds, so that a pause of the controller's own costs no node."""
    unanswered = 0
    while unanswered * PING_INTERVAL < member.silence_limit:
        member.heard.clear()
        member.send("ping")
        await asyncio.sleep(PING_INTERVAL)
        unanswered = 0 if member.heard.is_set() else unanswered + 1
    member.drop(f"it was silent for {member.silence_limit:g} s")
