"""One formation of the pipeline, from linking its stages to the first thing that goes wrong."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence

from flodl_modules.module_utils.findings import Finding, Refusal
from flodl_modules.module_utils.proof import new_nonce

from ..protocol import LINK_TIMEOUT, Message, Run, Sampling, Step
from .member import Member

_GRACE = 0.25  # a dead node's neighbours notice first; its own connection says more


class Epoch:
    def __init__(self, number: int, members: Sequence[Member], on_progress: Callable[[], None]) -> None:
        self.number = number
        self.members = list(members)
        self.fault: Finding | None = None
        self._on_progress = on_progress
        self._changed = asyncio.Event()
        self._formed: set[Member] = set()
        self._linked_ends = [0] * (len(members) - 1)  # link n joins stages n and n + 1
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[int | None]] = {}
        self._finished = dict.fromkeys(members, 0)
        self._moved_at = time.monotonic()

    @property
    def serving(self) -> bool:
        return self.fault is None and len(self._formed) == len(self.members)

    async def form(self) -> None:
        """Returns once serving or ended."""
        keys = [f"{self.number}-{new_nonce()}" for _ in self._linked_ends]
        for index, member in enumerate(self.members):
            upstream = downstream = None
            if index > 0:
                upstream = {"addr": self.members[index - 1].addr, "key": keys[index - 1]}
            if index < len(keys):
                after = self.members[index + 1].hello
                downstream = {"addr": after.addr, "ip": after.ip, "port": after.port, "key": keys[index]}
            member.send(
                "form", epoch=self.number, stages=len(self.members), upstream=upstream, downstream=downstream
            )
        deadline = time.monotonic() + LINK_TIMEOUT + 2
        while not self.serving and not self.fault and time.monotonic() < deadline:
            await self._wait(deadline - time.monotonic())
        if not self.serving:
            link = next((index for index, ends in enumerate(self._linked_ends) if ends < 2), None)
            silent = [member for member in self.members if member not in self._formed] or self.members
            self.end(
                _stalled(silent[0], LINK_TIMEOUT) if link is None else self._link_fault(link, "timed out")
            )

    async def watch(self, stall_timeout: float) -> Finding:
        """Returns what ended the epoch."""
        while not self.fault:
            await self._wait(min(1.0, stall_timeout / 4))
            if self._pending and time.monotonic() - self._moved_at > stall_timeout:
                self.end(_stalled(min(self.members, key=self._finished.__getitem__), stall_timeout))
        return self.fault

    def end(self, fault: Finding) -> None:
        if self.fault:
            return
        self.fault = fault
        for member in self.members:
            member.send("halt")
        for future in self._pending.values():
            future.set_result(None)
        self._pending.clear()
        self._changed.set()

    def submit(
        self, slot: int, position: int, tokens: list[int], sampling: Sampling | None
    ) -> asyncio.Future[int | None]:
        """Start a step on every stage. Pass the future to `result`."""
        self._raise_fault()
        if not self._pending:
            self._moved_at = time.monotonic()
        step = next(self._ids)
        for member in self.members:
            own_tokens = tokens if member is self.members[0] else None
            own_sampling = sampling if member is self.members[-1] else None
            member.send("step", step=Step(step, [Run(slot, position, len(tokens), own_sampling)], own_tokens))
        self._pending[step] = asyncio.get_running_loop().create_future()
        return self._pending[step]

    async def result(self, step: asyncio.Future[int | None]) -> int | None:
        token = await asyncio.shield(step)  # a step runs to its end even if its client leaves
        self._raise_fault()
        return token

    def hear(self, member: Member, message: Message) -> None:
        if self.fault or message.get("epoch") != self.number or member not in self._finished:
            return
        kind = message["type"]
        if kind == "done":
            self._finished[member], self._moved_at = message["id"], time.monotonic()
            self._on_progress()
            if member is self.members[-1]:
                self._pending.pop(message["id"]).set_result(message["tokens"][0])
        elif kind == "formed":
            self._formed.add(member)
            self._changed.set()
        elif kind in ("linked", "unlinked"):
            link = self.members.index(member) - (message["side"] == "upstream")
            if kind == "linked":
                self._linked_ends[link] += 1
            else:
                asyncio.get_running_loop().call_later(
                    _GRACE, self.end, self._link_fault(link, message["why"])
                )

    def _raise_fault(self) -> None:
        if self.fault:
            raise Refusal([self.fault])

    async def _wait(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._changed.set)
        await self._changed.wait()
        timer.cancel()
        self._changed.clear()

    def _link_fault(self, link: int, why: str) -> Finding:
        sender, receiver = self.members[link].hello, self.members[link + 1].hello
        code, what = ("link-broken", "broke") if self.serving else ("link-failed", "cannot form")
        return Finding(
            code,
            f"The link from {sender.addr} to {receiver.addr} {what}: {why}.",
            f"Allow TCP between {sender.ip} and {receiver.ip} in both directions: port {receiver.port}, and "
            "the ephemeral ports (net.ipv4.ip_local_port_range), which gloo uses. It is tried again.",
        )


def _stalled(member: Member, seconds: float) -> Finding:
    return Finding(
        "pipeline-stalled",
        f"Nothing has moved for {seconds:g} s: the pipeline waits on {member.addr} or the link into it.",
        f"Read `fdl-deploy logs {member.hello.host}`. If the host is only slow, raise deploy.stall_timeout.",
    )
