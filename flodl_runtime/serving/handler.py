"""Handles a request for text: authorises it, queues it, answers it and counts it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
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
from .wire import Event, EventStream, Framing, read_body, unless_left


class Answer(Protocol):
    """A parsed request, ready to be answered."""

    @property
    def framing(self) -> Framing | None:
        """None where the answer is one event, sent as a plain JSON body."""

    @property
    def grammar(self) -> Grammar | None:
        """That of its completions. It is compiled before the response starts, so that a refusal is a 400."""

    @property
    def prompt(self) -> Sequence[int]:
        """Its first prompt, by which a copy of the model is chosen."""

    @property
    def cache_salt(self) -> str:
        """Of one key's requests, only those with the same share cached prefixes."""

    def events(self, scheduler: Scheduler, meter: RequestMeter) -> AsyncGenerator[Any, None]:
        """Each is an `Event`. With no framing, the only one may be a whole `Response` instead."""


Parse = Callable[[bytes, FindModel], tuple[Answer, ServedModel]]  # with the model that the body names


class RequestHandler:
    """Serves every route that needs a model, whatever the shape of its request and answer."""

    def __init__(self, router: Router, holding: RequestHold, metrics: Metrics) -> None:
        self._router = router
        self._holding = holding
        self._metrics = metrics
        self._parser = BodyParser(lambda: max(one.codec.context for one in router.models()))

    async def serve(self, request: Request, authorize: Callable[[Request], str], parse: Parse) -> Response:
        """`authorize` refuses the client, or returns its key's id. `parse` gets a thread, as it is slow."""
        with contextlib.ExitStack() as held:
            meter = held.enter_context(self._metrics.request(request.scope["path"], notes_of(request)))
            meter.key_id = authorize(request)
            body = await read_body(request)
            if request.scope["state"].get(TURNED_AWAY):
                raise self._holding.refusal()
            answer, pipeline = await self._route(request, parse, body, meter.key_id)
            held.enter_context(pipeline.answering(len(body)))
            pipeline.scheduler.check_open()
            events = answer.events(pipeline.scheduler, meter)
            if answer.framing:
                return EventStream(events, held.pop_all(), answer.framing)
            only = await unless_left(request.receive, _only(events))
            return only if isinstance(only, Response) else JSONResponse(only)

    async def _route(
        self, request: Request, parse: Parse, body: bytes, key_id: str
    ) -> tuple[Answer, Pipeline]:
        """Parse the body and choose a copy. If a deploy replaces the model meanwhile, parse it again."""
        while True:
            with self._router.emptiest().place(len(body)):
                answer, model = await self._parser.parse(lambda body: parse(body, self._router.find), body)
                if answer.grammar:
                    await answer.grammar.compile()
            notes_of(request)["model"] = model.name
            if self._router.is_changing(model):
                if caller_of(request).role:  # our own client has a short timeout, and asks again
                    raise self._holding.refusal()
                await unless_left(request.receive, self._router.await_change(model, len(body)))
            if pipeline := self._router.choose(model, answer.prompt, cache_scope(key_id, answer.cache_salt)):
                return answer, pipeline


async def _only(events: AsyncGenerator[Event | Response, None]) -> Event | Response:
    [event] = [event async for event in events]
    return event
