"""The routes behind `logs`, `stacks` and `pull`. All that a script prints or writes needs credentials."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.runs import no_such_run

from ..links.callers import COMMAND, require
from ..protocol import Message
from .coordinator import Coordinator
from .hangs import format_stacks
from .history import RUNNING, PastRun
from .outputs import line
from .watch import Watch

LINES = "application/x-ndjson"
POLL, STILL_HERE = 0.1, 2.0


def run_routes(coordinator: Coordinator, watch: Watch) -> APIRouter:
    router = APIRouter()
    router.post("/answer")(watch.questions.answer)

    @router.post("/log")
    async def show_log(request: Request, run: int = 0, position: int = 0, follow: bool = False) -> Response:
        require(request, COMMAND)
        runs = coordinator.history.runs
        number = run or (runs[-1]["run"] if runs and not follow else coordinator.run.number)
        _entry(coordinator, number, awaited=follow)
        return StreamingResponse(_events(coordinator, number, position, follow=follow), media_type=LINES)

    @router.post("/stacks")
    async def show_stacks(request: Request) -> Response:
        require(request, COMMAND)
        if not coordinator.held():
            cause = f"No rank is running: run {coordinator.run.number} is {coordinator.phase}."
            raise refuse("not-training", cause, "See `fdl-deploy status`.")
        found = await watch.stacks()
        return Response(
            line({**found, "text": format_stacks(found["ranks"])}), media_type=JSONResponse.media_type
        )

    @router.post("/question")
    async def ask_host(request: Request) -> Response:
        require(request, COMMAND)
        asked = await request.json()
        member = coordinator.members.get(asked["host"])
        if member is None:
            cause = f"{asked['host']} is not connected to the controller."
            raise refuse("host-silent", cause, "Try again when `fdl-deploy status` lists it.")
        answer = watch.questions.ask(member, asked["question"])
        first = await anext(answer, b"")  # so that a host that never answers is a refusal

        async def blocks() -> AsyncIterator[bytes]:
            async with contextlib.aclosing(answer):
                with contextlib.suppress(Refusal):  # the asker sees that it is cut short
                    yield first
                    async for block in answer:
                        yield block

        return StreamingResponse(blocks(), media_type="application/octet-stream")

    return router


def _entry(coordinator: Coordinator, number: int, *, awaited: bool) -> PastRun | None:
    """None for a run that is `awaited` and has yet to begin."""
    current = coordinator.run
    if entry := coordinator.history.find("run", number):
        if awaited and coordinator.expired and entry["outcome"] == RUNNING:
            raise Refusal([coordinator.expired])
        return entry
    if awaited and number == current.number and current.phase == "open":
        if coordinator.expired:
            raise Refusal([coordinator.expired])
        return None
    raise no_such_run(number, coordinator.history.runs)


async def _events(
    coordinator: Coordinator, number: int, position: int, *, follow: bool
) -> AsyncIterator[bytes]:
    """Lines, each batch with the position after it. A batch with none means that there are no more yet."""
    told: Message = {}
    told_at = 0.0
    while True:
        entry = coordinator.history.find("run", number)
        lines, after = coordinator.history.log_of(entry).read(position) if entry else ([], position)
        if after > position:
            position, told = after, {}
            yield line({"run": number, "position": position, "lines": lines, "more": True})
            await asyncio.sleep(0)
            continue
        try:
            entry = _entry(coordinator, number, awaited=follow)
        except Refusal as refusal:
            yield line({"refusal": refusal.to_json()})
            return
        if entry and (entry["outcome"] != RUNNING or not follow):
            yield line({"done": True, "run": number, "position": position, "lines": [], "outcome": entry})
            return
        event = {"run": number, "position": position, "lines": [], "standing": _standing(coordinator)}
        if event != told or coordinator.clock() > told_at + STILL_HERE:
            told, told_at = event, coordinator.clock()
            yield line(event)
        await asyncio.sleep(POLL)


def _standing(coordinator: Coordinator) -> str:
    run, phase = coordinator.run, coordinator.phase
    if phase == "training":
        return f"Run {run.number} is training on {len(run.cohort)} host(s), in epoch {run.epoch}."
    return " ".join([*([run.error.cause] if run.error else []), f"Run {run.number} is {phase}."])
