"""The routes behind `fdl-deploy run` and `cancel`.

The command sends one archive. Every host fetches and stages it. Only when all have done so do they take
it up, and dial again to form the run. The controller keeps nothing of it.
"""

from __future__ import annotations

import asyncio
import json
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import IO

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.files import BLOCK, explain_os_error
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_modules.module_utils.script.archive import NEEDS_DEPLOY

from ..links.callers import COMMAND, require
from ..protocol import Message
from .coordinator import STRAGGLERS, UNDER_WAY_FIX, Coordinator
from .membership import HostMember
from .messages import TICKET
from .outputs import line
from .questions import Questions
from .routes import LINES, STILL_HERE

POLL = 0.02
RETURN_WAIT = 3.0  # for a host that dials again after a run's end
_DEPLOY = "Run `fdl-deploy up`."


class Submissions:
    def __init__(self, coordinator: Coordinator, questions: Questions) -> None:
        self._coordinator, self._questions = coordinator, questions
        self._archives: dict[str, IO[bytes]] = {}  # by request; at most one
        self.router = APIRouter()
        for route in (self.digests, self.submit, self.archive, self.cancel):
            self.router.post(f"/run/{route.__name__}")(route)

    async def cancel(self, request: Request, run: int) -> Response:
        require(request, COMMAND)
        self._coordinator.cancel(run)
        return JSONResponse({})

    async def digests(self, request: Request) -> Response:
        """Those of the contents that every host has."""
        require(request, COMMAND)
        answers = await self._ask_all(list(self._coordinator.members), {"for": "digests"})
        held = [set(answer["digests"]) for answer in answers]
        common = sorted(set.intersection(*held)) if held else []
        return Response(line({"digests": common}), media_type=JSONResponse.media_type)

    async def archive(self, request: Request) -> Response:
        """For a host, which has the request's id from its question."""
        stream = self._archives.get(request.headers.get(TICKET, ""))
        if stream is None:
            return Response(status_code=410)
        size = os.fstat(stream.fileno()).st_size

        async def blocks() -> AsyncIterator[bytes]:
            for offset in range(0, size, BLOCK):
                if not stream.closed:
                    yield os.pread(stream.fileno(), BLOCK, offset)

        return StreamingResponse(blocks(), headers={"Content-Length": str(size)})

    async def submit(self, request: Request) -> Response:
        """The body is a line of JSON, and the archive. `_begin` has the line's fields."""
        require(request, COMMAND)
        stream, head = None, b""
        try:
            stream = tempfile.TemporaryFile(dir=self._coordinator.config.state_dir)  # noqa: SIM115
            async for block in request.stream():
                if not head.endswith(b"\n"):
                    first, newline, block = block.partition(b"\n")
                    head += first + newline
                stream.write(block)
            stream.flush()
        except OSError as error:
            raise explain_os_error(error) from None
        return StreamingResponse(self._events(stream, json.loads(head)), media_type=LINES)

    async def _events(self, stream: IO[bytes], order: Message) -> AsyncIterator[bytes]:
        """If the command goes away before the run has begun, none begins."""
        work = asyncio.ensure_future(self._begin(stream, order["releases"], order["deployed_for"]))
        try:
            while not (await asyncio.wait([work], timeout=STILL_HERE))[0]:
                yield line({"refused": [one["cause"] for one in self._coordinator.members.refusals]})
            yield line({"done": True, "run": work.result()})
        except Refusal as refusal:
            yield line({"refusal": refusal.to_json()})
        finally:
            work.cancel()
            stream.close()

    async def _begin(self, stream: IO[bytes], releases: Mapping[str, str], deployed_for: float) -> int:
        """Returns the run's number. Hosts must have the `releases` that the file asks for.

        A run that has begun in the last `deployed_for` seconds is this request's: its deploy has begun it.
        """
        coordinator, request, since = self._coordinator, new_nonce(), time.time() - deployed_for
        if self._archives:
            raise refuse("busy", "Another `fdl-deploy run` is being sent.", "Try again when it has begun.")

        def begun() -> int | None:
            last = coordinator.history.runs[-1:]
            if deployed_for and last and last[0]["began"] >= since and not last[0].get("adopted"):
                return last[0]["run"]
            if coordinator.run.is_under_way:
                raise refuse("run-under-way", f"Run {coordinator.run.number} is under way.", UNDER_WAY_FIX)
            return None

        self._archives[request] = stream
        try:
            await self._until(lambda: bool(begun()) or self._is_idle(), STRAGGLERS)
            await self._until(lambda: bool(begun()) or not self._absent(), RETURN_WAIT)
            if number := begun():
                return number
            members = self._hosts(releases, deployed=bool(deployed_for))
            await self._ask_all(members, {"for": "stage", "request": request})
            return begun() or await self._form(request, members)
        finally:
            del self._archives[request]

    def _is_idle(self) -> bool:
        busy = (
            one.run or (one.report and one.report.stage in ("ready", "running"))
            for one in self._coordinator.members
        )
        return not any(busy)

    def _absent(self) -> list[str]:
        return [
            host for host in self._coordinator.config.rules.roster if not self._coordinator.members.get(host)
        ]

    def _hosts(self, releases: Mapping[str, str], *, deployed: bool) -> list[HostMember]:
        coordinator, absent = self._coordinator, self._absent()
        members, rules = list(coordinator.members), coordinator.config.rules
        if behind := [
            one.host for one in members if releases.get(one.host, one.hello.release) != one.hello.release
        ]:
            raise refuse(NEEDS_DEPLOY, f"The file's settings are not those of {some(behind)}.", _DEPLOY)
        if refused := [one for one in coordinator.members.refusals if one["addr"] in absent and not deployed]:
            raise refuse(NEEDS_DEPLOY, refused[0]["cause"], _DEPLOY)
        if not rules.has_quorum({one.host: one.hello.ranks for one in members}):
            cause = "The hosts that have joined make no quorum" + f", without {some(absent)}" * bool(absent)
            if deployed:
                raise refuse("no-quorum", f"{cause}.", "Try again when `fdl-deploy status` lists more.")
            raise refuse(NEEDS_DEPLOY, f"{cause}.", _DEPLOY)
        return members

    async def _form(self, request: str, members: Sequence[HostMember]) -> int:
        coordinator = self._coordinator
        coordinator.expect(request, members)
        run, patience = coordinator.run, coordinator.config.stall_timeout + STRAGGLERS
        try:
            await self._until(
                lambda: bool(run.terms.id or run.terms.cancelled or coordinator.expired), patience
            )
            if run.terms.id:
                return run.number
            why = (
                "It was cancelled." if run.terms.cancelled else f"Its hosts were not ready in {patience:g} s."
            )
            causes = " ".join([why, *(one["cause"] for one in coordinator.members.refusals)])
            fix = "See `fdl-deploy status`, and `fdl-deploy logs HOST` for a host that is absent."
            raise refuse("not-joined", f"Run {run.number} has not begun. {causes}", fix)
        finally:
            if not run.terms.id:
                coordinator.cancel(run.number)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = self._coordinator.clock() + seconds
        while not condition() and self._coordinator.clock() < deadline:
            await asyncio.sleep(POLL)

    async def _ask_all(self, members: Sequence[HostMember], question: Message) -> list[Message]:
        """Refuses with the first failure, and names the hosts that have it."""

        async def ask(member: HostMember) -> Message:
            try:
                return await self._questions.reply(member, question)
            except ValueError:
                silence = refuse(
                    "host-silent", "Its answer broke off.", f"See `fdl-deploy logs {member.host}`."
                )
                return {"refusal": silence.to_json()}
            except Refusal as refusal:
                return {"refusal": refusal.to_json()}

        answers = await asyncio.gather(*map(ask, members))
        if failed := next((answer for answer in answers if "refusal" in answer), None):
            hosts = [one.host for one, answer in zip(members, answers, strict=True) if answer == failed]
            refusal = Refusal.from_json(failed["refusal"])
            findings = [
                Finding(one.code, f"On {some(hosts)}: {one.cause}", one.fix) for one in refusal.findings
            ]
            raise Refusal(findings, permanent=refusal.permanent, log=refusal.log)
        return answers
