"""Handles a request for text: authorises it, queues it, answers it and counts it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, Protocol

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from ..links.callers import caller_of
from ..links.request_log import notes_of
from .completion import cache_scope
from .handoff.connections import TURNED_AWAY
from .handoff.hold import RequestHold
from .metrics import Metrics, RequestMeter
from .parsing import BodyParser
from .pipelines import Pipeline
from .router import FindModel, Router, ServedModel
from .scheduling.scheduler import Scheduler
from .text.grammar import Grammar
from .wire import Event, EventStream, Framing, unless_left


class Answer(Protocol):
    @property
    def framing(self) -> Framing | None:
        """None where the answer is one event, sent as a plain JSON body."""

    @property
    def grammar(self) -> Grammar | None:
        """That of its completions. It is compiled before the response starts, so that a refusal is a 400."""

    @property
    def prompt(self) -> Sequence[int]:
        """Its first prompt, by which a copy of the model is chosen, with its `cache_salt` if it has one."""

    def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Any, None]:
        """Each is an `Event`. With no framing, the only one may be a whole `Response` instead."""


Parse = Callable[[bytes, FindModel], Answer]  # it looks up the model that the body names, once


class RequestHandler:
    def __init__(self, router: Router, holding: RequestHold, metrics: Metrics) -> None:
        self._router = router
        self._holding = holding
        self._metrics = metrics
        self._parser = BodyParser(lambda: max(one.codec.context for one in router.models()))

    async def serve(
        self,
        request: Request,
        admit: Callable[[Request], Awaitable[bytes]],
        parse: Parse,
    ) -> Response:
        """`admit` checks the client and returns the body. `parse` may take a while, so it gets a thread."""
        with contextlib.ExitStack() as held:
            meter = held.enter_context(self._metrics.request(request.scope["path"], notes_of(request)))
            body = await admit(request)
            if request.scope["state"].get(TURNED_AWAY):
                raise self._holding.refusal()
            answer, pipeline = await self._route(request, parse, body, meter.key)
            held.enter_context(pipeline.answering(len(body)))
            pipeline.scheduler.check_open()
            events = answer.events(pipeline.scheduler, meter)
            if answer.framing:
                return EventStream(events, held.pop_all(), answer.framing)
            only = await unless_left(request.receive, _only(events))
            return only if isinstance(only, Response) else JSONResponse(only)

    async def _route(self, request: Request, parse: Parse, body: bytes, key: str) -> tuple[Answer, Pipeline]:
        """Parse the body and choose a copy. If a deploy replaces the model meanwhile, parse it again."""
        while True:
            with self._router.emptiest().place(len(body)):
                answer, model = await self._parse(parse, body)
                if answer.grammar:
                    await answer.grammar.compile()
            notes_of(request)["model"] = model.name
            if self._router.is_changing(model):
                if caller_of(request).role:  # our own client has a short timeout, and asks again
                    raise self._holding.refusal()
                await unless_left(request.receive, self._router.await_change(model, len(body)))
            scope = cache_scope(key, getattr(answer, "cache_salt", ""))
            if pipeline := self._router.choose(model, answer.prompt, scope):
                return answer, pipeline

    async def _parse(self, parse: Parse, body: bytes) -> tuple[Answer, ServedModel]:
        found = []

        def find(name: str | None, node: str | None = None, embeds: bool | None = None) -> ServedModel:
            found.append(self._router.find(name, node, embeds))
            return found[0]

        answer = await self._parser.parse(lambda body: parse(body, find), body)
        return answer, found[0]


async def _only(events: AsyncGenerator[Event | Response, None]) -> Event | Response:
    [event] = [event async for event in events]
    return event
