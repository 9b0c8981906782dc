"""Who is here, and forming the pipeline whenever everyone is."""

from __future__ import annotations

import asyncio
import collections
import time

from flodl_modules.module_utils.files import read_json, write_json
from flodl_modules.module_utils.findings import Finding, Refusal, refuse

from ..process import log
from ..protocol import Message
from .admission import Hello
from .config import ControllerConfig
from .epoch import Epoch
from .member import Member

INCUMBENT_TIMEOUT = 2.0
RETRY_AFTER = 2.0
REFUSALS_KEPT = 8


class Cluster:
    def __init__(self, config: ControllerConfig) -> None:
        self.config = config
        self.started_at = time.monotonic()
        self.members: dict[str, Member] = {}
        self.refusals: collections.deque[dict[str, str]] = collections.deque(maxlen=REFUSALS_KEPT)
        self.error: Finding | None = None
        self.steps = 0
        self._epoch_file = config.state_dir / "epoch.json"
        stored = read_json(self._epoch_file)
        number = stored.get("epoch") if isinstance(stored, dict) else None
        self.epoch_number = number if isinstance(number, int) else 0
        self._store_epoch(self.epoch_number)  # a folder that cannot be written should show at once
        self._epoch: Epoch | None = None
        self._changed = asyncio.Event()

    @property
    def serving(self) -> bool:
        return self._epoch is not None and self._epoch.serving

    def missing(self) -> list[str]:
        loaded = {addr for addr, member in self.members.items() if member.loaded}
        return [stage.addr for stage in self.config.stages if stage.addr not in loaded]

    def live_epoch(self) -> Epoch:
        if self._epoch and self._epoch.serving:
            return self._epoch
        if self.error:
            raise refuse("not-serving", f"The model is not being served. {self.error.cause}", self.error.fix)
        why = f"waiting for {', '.join(self.missing())}" if self.missing() else "its stages are linking up"
        raise refuse("not-serving", f"The model is not being served: {why}.", "See `fdl-deploy status`.")

    async def admit(self, hello: Hello) -> Member:
        """A node that still answers keeps its place; a dead connection gives way."""
        while (present := self.members.get(hello.addr)) is not None:
            if present.hello.instance != hello.instance and await present.answers(INCUMBENT_TIMEOUT):
                raise refuse(
                    "duplicate-node",
                    f"{hello.addr} is already connected, from {present.hello.host}, and still answers.",
                    "Stop the other process, or give each node its own addr.",
                )
            self.remove(present, "it dialled again")
        member = self.members[hello.addr] = Member(hello)
        for refusal in [refusal for refusal in self.refusals if refusal["addr"] == hello.addr]:
            self.refusals.remove(refusal)
        if len(self.members) == len(self.config.stages):
            self.error = None
        log.info("Admitted %s.", hello.addr)
        return member

    def note_refusal(self, addr: str, refusal: Refusal) -> None:
        finding = refusal.findings[0]
        entry = {"addr": addr, "code": finding.code, "cause": finding.cause}
        if entry not in self.refusals:
            self.refusals.append(entry)
            log.warning("Refused %s: %s [%s]", addr, finding.cause, finding.code)

    def remove(self, member: Member, why: str) -> None:
        member.drop(why)
        if self.members.get(member.addr) is not member:
            return
        del self.members[member.addr]
        self.error = Finding(
            "node-lost",
            f"Node {member.addr} on {member.hello.host} was lost: {why}.",
            f"Read `fdl-deploy logs {member.hello.host}`. The pipeline forms again when the node returns.",
        )
        log.warning("%s", self.error.cause)
        if self._epoch:
            self._epoch.end(self.error)
        self._changed.set()

    def hear(self, member: Member, message: Message) -> None:
        member.heard.set()
        if message["type"] == "loaded":
            if not member.loaded:
                log.info("%s has loaded its layers.", member.addr)
            member.mark_loaded([str(name) for name in message["gpus"]])
            self._changed.set()
        elif self._epoch:
            self._epoch.hear(member, message)

    async def keep_formed(self) -> None:
        while True:
            while self.missing():
                await self._changed.wait()
                self._changed.clear()
            await asyncio.to_thread(self._store_epoch, self.epoch_number + 1)
            if not self.missing():
                await self._run_epoch()

    async def _run_epoch(self) -> None:
        self.epoch_number += 1
        members = [self.members[stage.addr] for stage in self.config.stages]
        epoch = self._epoch = Epoch(self.epoch_number, members, self._count_step)
        await epoch.form()
        if served := epoch.serving:
            self.error = None
            log.info("Serving in epoch %d.", epoch.number)
        fault = await epoch.watch(self.config.stall_timeout)
        if fault.code != "node-lost":
            if fault != self.error:
                log.warning("Epoch %d ended: %s", epoch.number, fault)
            self.error = fault
            await asyncio.sleep(0 if served else RETRY_AFTER)

    def _count_step(self) -> None:
        self.steps += 1

    def _store_epoch(self, number: int) -> None:
        write_json(self._epoch_file, {"format": 1, "epoch": number})
