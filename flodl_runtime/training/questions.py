"""Passes a question to a host, and its answer back, at the pace of whoever asked."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.proof import new_nonce

from ..protocol import Message
from .membership import HostMember
from .messages import ANSWER_STALL, TICKET

HOST_STALL = 25.0  # less than a client waits, so that it hears why


class Questions:
    """The question goes over the host's link, with a ticket. The host posts its answer with that ticket."""

    def __init__(self) -> None:
        self._open: dict[str, asyncio.Queue[bytes]] = {}

    async def ask(self, member: HostMember, question: Message) -> AsyncGenerator[bytes, None]:
        ticket = new_nonce()
        blocks = self._open.setdefault(ticket, asyncio.Queue(4))
        member.send("question", ticket=ticket, question=question)
        try:
            while block := await asyncio.wait_for(blocks.get(), HOST_STALL):
                yield block
        except asyncio.TimeoutError:
            cause = f"{member.host} has sent nothing for {HOST_STALL:g} s."
            raise refuse("host-silent", cause, f"See `fdl-deploy logs {member.host}`.") from None
        finally:
            del self._open[ticket]
            while not blocks.empty():  # so that the answer's handler wakes, and ends
                blocks.get_nowait()

    async def reply(self, member: HostMember, question: Message) -> Message:
        """An answer that is one object. Raises ValueError if it breaks off."""
        async with contextlib.aclosing(self.ask(member, question)) as answer:
            return dict(json.loads(b"".join([block async for block in answer])))

    async def answer(self, request: Request) -> Response:
        ticket = request.headers.get(TICKET, "")
        blocks = self._open.get(ticket)
        if blocks is not None:
            with contextlib.suppress(asyncio.TimeoutError):
                with contextlib.suppress(ClientDisconnect):
                    async for block in request.stream():
                        if ticket not in self._open:
                            break
                        if block:
                            await asyncio.wait_for(blocks.put(block), ANSWER_STALL)
                await asyncio.wait_for(blocks.put(b""), ANSWER_STALL)
        return Response(status_code=410 if blocks is None else 204, headers={"Connection": "close"})
