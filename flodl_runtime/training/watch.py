"""The controller's watch over a cohort: it has the hosts look at their ranks, and reports a hang."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.proof import new_nonce

from ..process import log
from ..protocol import Message
from .coordinator import Coordinator
from .hangs import Hang, HostLook, format_stacks, judge
from .history import own_line
from .membership import HostMember
from .questions import Questions

LONGEST_INTERVAL, SHORTEST_INTERVAL = 8.0, 1.0
LOOK_WAIT, STACKS_WAIT = 10.0, 15.0
STACKS_CHARS = 100_000  # of a hang's, which /state.json carries
_FIX = (
    "`fdl-deploy stacks` shows all threads. "
    "If the script waits on purpose, let it print a line now and then, or raise deploy.hang_timeout."
)


class _Found(NamedTuple):
    forming: str
    hang: Hang
    stacks: str


class Watch:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self.questions = coordinator, Questions()
        self._ticket = ""
        self._looks: dict[str, HostLook] = {}
        self._found: _Found | None = None

    def describe(self) -> Message | None:
        """The hang, for /state.json."""
        run, found = self._coordinator.run, self._found
        if not found or (run.phase, run.forming) != ("training", found.forming):
            return None
        return {
            **Finding("hung", found.hang.cause, _FIX).to_json(),
            "secs": round(found.hang.seconds),
            "ranks": [{"host": host, "rank": rank} for host, rank in found.hang.suspects],
            "stacks": found.stacks,
        }

    def hear(self, member: HostMember, message: Message) -> None:
        history = self._coordinator.history
        if message["type"] == "progress" and message["ticket"] == self._ticket:
            self._looks[member.host] = HostLook.from_json(message["look"])
        elif message["type"] == "job":
            history.hear_job(member.host, message)
        elif message["type"] == "output":
            member.send("logged", line=history.hear_output(member.host, member.instance, message))

    async def run(self) -> None:
        timeout = self._coordinator.config.hang_timeout
        interval = min(LONGEST_INTERVAL, max(SHORTEST_INTERVAL, timeout / 10))
        while timeout:
            await asyncio.gather(self._check(timeout), asyncio.sleep(interval))

    async def _check(self, timeout: float) -> None:
        """It judges only when every host has answered: one that is cut off may well be training."""
        coordinator = self._coordinator
        forming, hosts = coordinator.run.forming, coordinator.held().keys()
        self._ticket, self._looks = new_nonce(), {}
        members = [member for member in map(coordinator.members.get, hosts) if member]
        for member in members:
            member.send("watch", ticket=self._ticket)
        deadline = coordinator.clock() + LOOK_WAIT
        while len(self._looks) < len(members) and coordinator.clock() < deadline:
            await asyncio.sleep(0.1)
        if not hosts or self._looks.keys() != hosts:
            return
        hang, known = judge({host: self._looks[host] for host in hosts}, timeout), self.describe()
        if hang is None:
            if known:
                self._note("The run makes progress again.")
            self._found = None
        elif known and self._found and self._found.hang.why == hang.why:
            self._found = self._found._replace(hang=hang)
        else:
            ranks = [{**one, "threads": one["threads"][:1]} for one in (await self.stacks())["ranks"]]
            stacks = format_stacks(ranks, hang.suspects)[:STACKS_CHARS]
            self._found = _Found(forming, hang, stacks)
            if self.describe():
                self._note(hang.cause, stacks.splitlines())
                if coordinator.config.hang_restart:
                    coordinator.abort(Finding("hung", hang.cause, "See `fdl-deploy logs`."), stacks)

    def _note(self, text: str, details: Sequence[str] = ()) -> None:
        log.warning("%s", text)
        history = self._coordinator.history
        if run := history.find("id", self._coordinator.run.terms.id):
            history.log_of(run).append(map(own_line, [text, *details]))

    async def stacks(self) -> Message:
        """Each rank with its threads, and the hosts of the cohort that have not answered."""
        hosts = list(self._coordinator.held())
        found = dict(zip(hosts, await asyncio.gather(*map(self._stacks_of, hosts)), strict=True))
        return {
            "ranks": [{"host": host, **rank} for host, ranks in found.items() for rank in ranks or ()],
            "missing": [host for host, ranks in found.items() if ranks is None],
        }

    async def _stacks_of(self, host: str) -> list[Message] | None:
        with contextlib.suppress(Refusal, ValueError, KeyError, asyncio.TimeoutError):
            if member := self._coordinator.members.get(host):
                reply = self.questions.reply(member, {"for": "stacks"})
                return list((await asyncio.wait_for(reply, STACKS_WAIT))["ranks"])
        return None
