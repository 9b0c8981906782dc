"""Handles a request for text: authorises it, queues it, answers it and counts it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from ..links.request_log import notes_of
from .grammar import Grammar
from .handoff import TURNED_AWAY, RequestHold
from .metrics import Metrics, RequestMeter
from .parsing import BodyParser
from .scheduler import Scheduler
from .wire import Event, EventStream, Framing, unless_left


class Answer(Protocol):
    @property
    def framing(self) -> Framing | None:
        """None where the answer is one event, sent as a plain JSON body."""

    @property
    def grammar(self) -> Grammar | None:
        """That of its completions. It is compiled before the response starts, so that a refusal is a 400."""

    def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Event, None]: ...


class RequestHandler:
    def __init__(self, scheduler: Scheduler, holding: RequestHold, metrics: Metrics) -> None:
        self._scheduler = scheduler
        self._holding = holding
        self._metrics = metrics
        self._parser = BodyParser(scheduler.context)

    async def serve(
        self,
        request: Request,
        admit: Callable[[Request], Awaitable[bytes]],
        parse: Callable[[bytes], Answer],
    ) -> Response:
        """`admit` checks the client and returns the body. `parse` may take a while, so it gets a thread."""
        with contextlib.ExitStack() as held:
            meter = held.enter_context(self._metrics.request(request.scope["path"], notes_of(request)))
            body = await admit(request)
            if request.scope["state"].get(TURNED_AWAY):
                raise self._holding.refusal()
            held.enter_context(self._scheduler.place(len(body)))
            answer = await self._parser.parse(parse, body)
            if answer.grammar:
                await answer.grammar.compile()
            self._scheduler.check_open()
            events = answer.events(self._scheduler, meter)
            if answer.framing:
                return EventStream(events, held.pop_all(), answer.framing)
            return JSONResponse(await unless_left(request.receive, _only(events)))


async def _only(events: AsyncGenerator[Event, None]) -> Event:
    [event] = [event async for event in events]
    return event
