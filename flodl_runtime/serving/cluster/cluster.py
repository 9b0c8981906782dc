"""Forms the pipeline from the connected nodes, and forms it again after every loss or new plan."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.memory import blocks_for

from ...control import clock
from ...process import log
from ...protocol import SILENCE_LIMIT, Message
from .assignment import Chain, Present, is_whole, standby_layers
from .capacity import Capacity
from .config import PipelineConfig
from .epoch import Epoch
from .member import StageMember, check_hello
from .membership import History, StageMembership
from .placement import Placement, Quorum

RETRY_AFTER = 2.0
RETURN_GRACE = 10.0  # for a node to dial again, after it gave up on a controller that had stalled
ARRIVAL_GRACE = 2.0  # for the other nodes, after one has come over from the other controller
_LOOK_AGAIN = 0.5  # free memory, holds and settling change without a message
_STALLED = Finding(
    "controller-stalled",
    "The controller did not run for a while, and nodes gave up on it. They dial again.",
    "Check that its host is not short of memory or CPU time, and is not being suspended.",
)


class Cluster:
    """One pipeline's state: its members, its placement and its current epoch."""

    def __init__(self, config: PipelineConfig, arch: Architecture, position: int) -> None:
        self.config, self.arch = config, arch
        self.started_at = time.monotonic()
        self.history = History()
        self.capacity = Capacity(config, arch)
        self.membership = StageMembership(self.capacity, self.history, self._note_loss)
        self.members = self.membership.connected
        self.placement = Placement(config, arch.layers, position)
        self.quorum = Quorum(None if self.placement.chain else config.admission)
        self.error: Finding | None = None
        self.recovering = self.placement.held  # it served a moment ago, and has a way to serve again
        self.has_served = False
        self.steps = 0
        self.on_change: Callable[[], None] = lambda: None
        self._epoch: Epoch | None = None
        self._awaited: dict[str, asyncio.TimerHandle] = {}  # nodes that have RETURN_GRACE, by addr
        self._arrived_at = -math.inf  # when a node last came over from the other controller
        self._changed = asyncio.Event()

    @property
    def live(self) -> Epoch | None:
        return self._epoch if self._epoch and self._epoch.serving else None

    @property
    def serving(self) -> bool:
        return self.live is not None

    @property
    def chain(self) -> Chain:
        return self.live.chain if self.live else self.placement.wanted

    @property
    def progress_at(self) -> float:
        """When a pipeline that does not serve last came nearer to it."""
        if self._awaited:
            return clock.now()
        return max(self.membership.loading_at, self._epoch.moved_at if self._epoch else 0)

    def missing(self) -> list[str]:
        """The nodes of the wanted chain that have not loaded their layers."""
        loaded = {
            addr: member.assigned
            for addr, member in self.membership.current(self.config).items()
            if member.loaded
        }
        return [part.addr for part in self.placement.wanted if loaded.get(part.addr) != part.layers]

    def outage(self) -> Refusal:
        """The refusal for a request while the pipeline does not serve."""
        if self.error:
            return refuse("not-serving", f"The model is not being served. {self.error.cause}", self.error.fix)
        waits = ", ".join(self.missing()) if self.chain else "nodes"
        why = f"waiting for {waits}" if waits else "its stages are linking up"
        return refuse("not-serving", f"The model is not being served: {why}.", "See `fdl-deploy status`.")

    async def admit(self, node: Message) -> StageMember:
        hello = check_hello(self.config, node)
        member = await self.membership.admit(hello, self.config.heartbeat_timeout)
        complete = all(part.addr in self.members for part in self.placement.wanted)
        if complete and self.error and self.error.code == "node-lost":
            self.error = None
        if self.serving:
            self._share_placement([member])
        return member

    def expect_arrivals(self) -> None:
        """Nodes are coming over from the other controller. Requests wait, and no layers move just yet."""
        if not self.serving:
            self.recovering = True
            self._arrived_at = self.membership.loading_at = clock.now()

    def take_over(self, shared: Message) -> None:
        """Go on from the other controller's placement, of which a node has brought its copy."""
        if not self.serving and self.placement.adopt(shared):
            self.quorum, self.error = Quorum(None), None
            if clock.now() - self._arrived_at > ARRIVAL_GRACE:
                self.history.note("takeover", "Nodes have come over from the other controller.")

    def _share_placement(self, members: Iterable[StageMember]) -> None:
        for member in members if self.config.controllers else ():
            member.send("served", record=self.placement.shared())

    def hear(self, member: StageMember, message: Message) -> None:
        if message["type"] == "loaded" and message["blocks"] < blocks_for(self.config.context):
            raise ValueError("a request could wait for blocks for ever")
        if message["type"] in ("pong", "offer", "loaded", "fault"):
            self.membership.hear(member, message)
            if message["type"] == "offer" and (timer := self._awaited.pop(member.addr, None)):
                timer.cancel()
            if message["type"] != "pong":
                self._changed.set()
        elif self._epoch and self._epoch.expects(member, message):
            self.steps += message["type"] == "done"
            self._epoch.hear(member, message)

    def _has_stalled(self) -> bool:
        """Whether this process was just now silent for so long that nodes may have given up on it."""
        limit = min(self.config.heartbeat_timeout, SILENCE_LIMIT)
        return clock.stalled(within=limit + 1) > limit / 2

    def _note_loss(self, member: StageMember, why: str) -> None:
        """After a stall of the controller's own, a node counts as lost only if it does not dial again."""
        if not self._has_stalled():
            self._lose(member, why)
            return
        if not self._awaited:
            self.history.note("stalled", _STALLED.cause)
        if member.addr not in self._awaited:
            loop = asyncio.get_running_loop()
            self._awaited[member.addr] = loop.call_later(RETURN_GRACE, self._lose, member, why)
        if self._epoch and member in self._epoch.members:
            self._epoch.end(_STALLED)
        self._changed.set()

    def _lose(self, member: StageMember, why: str) -> None:
        if timer := self._awaited.pop(member.addr, None):
            timer.cancel()
        node = f"Node {member.addr} on {member.hello.host}"
        cause = f"{member.fault.cause} {member.fault.fix}" if member.fault else f"{node} was lost: {why}."
        if self.placement.held and not member.fault:
            cause = f"{node} stopped during a deploy."
            self.history.note("stopped", cause)
        else:
            self.history.note_loss(member.hello.instance, cause)
        if any(part.addr == member.addr for part in self.chain):
            fix = f"Read `fdl-deploy logs {member.hello.host}`. The pipeline forms again when it returns."
            has_standby = self.members.keys() - {part.addr for part in self.chain}
            if not (self.placement.held or has_standby or any(one.covers for one in self.config.stages)):
                fix += " To ride out such a loss, add a standby."
            lost = Finding("node-lost", cause, fix)
            if member.fault or not self.placement.held:
                self.error = member.fault or lost
            if self.live:
                self.placement.note_loss()
            if self._epoch and member in self._epoch.members:
                self._epoch.end(lost)
        self._changed.set()

    def follow(self, config: PipelineConfig, position: int) -> None:
        """Take up a new plan. What serves goes on until that plan's nodes are here."""
        self.config = config
        self.placement.follow(config)
        self.placement.move_to(position)
        self._changed.set()

    def close(self) -> None:
        """The plan no longer has this pipeline. Its nodes dial again, for whichever has them now."""
        self.error = Finding("plan-changed", "A deploy has replaced or removed the model.", "Ask again.")
        if self._epoch:
            self._epoch.end(self.error)
        self._give_up()
        for member in self.members.values():
            member.drop("its pipeline was replaced")

    def fail_back(self) -> None:
        """Give every node its planned layers again."""
        if not self.config.chain:
            raise refuse("no-plan", "This cluster's nodes dial in, so no plan names them.", "Nothing to do.")
        current = self.membership.current(self.config)
        if absent := [part.addr for part in self.config.chain if part.addr not in current]:
            cause = f"The plan needs {', '.join(absent)}, which is not connected."
            raise refuse("node-lost", cause, "Bring it back first. The pipeline is left as it is.")
        moving = [part for part in self.config.chain if part not in self.chain]
        if sick := self.membership.gpu_faults.of([part.addr for part in moving]):
            raise refuse(
                sick[0]["code"], f"The plan needs {sick[0]['addr']}. {sick[0]['cause']}", sick[0]["fix"]
            )
        if self.placement.wanted != self.config.chain:
            self.history.note("failback", "Every node takes its planned layers again.")
            self.placement.return_to_plan()
            self._changed.set()

    async def keep_formed(self) -> None:
        while True:
            chain = self._choose_chain()
            if chain and not self.missing():
                await self._run_epoch(chain)
            else:
                await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        timer = asyncio.get_running_loop().call_later(_LOOK_AGAIN, self._changed.set)
        await self._changed.wait()
        timer.cancel()
        self._changed.clear()

    def _present(self, *, settling_too: bool = False) -> Present:
        placed = [part.addr for part in (*self.placement.chain, *self.placement.wanted)]
        return self.membership.candidates(
            self.config, self.members if settling_too or not self.placement.chain else placed
        )

    def _choose_chain(self) -> Chain | None:
        """Choose a chain and tell each node what to load. Requests wait only while one is possible."""
        everyone = self._present(settling_too=True)
        since_arrival = clock.now() - self._arrived_at
        if (self._awaited or since_arrival < ARRIVAL_GRACE) and not is_whole(self.placement.wanted, everyone):
            return None
        chain = self.placement.choose(self._present()) if self.quorum.may_form(everyone) else None
        if self.quorum.is_closed and not self.chain and everyone and not self.placement.best(everyone):
            cause = f"The {len(everyone)} nodes that have joined cannot hold the model."
            self.error = Finding("model-too-large", cause, "Boot another, or bake a narrower precision.")
        may_come = self.placement.held or since_arrival < RETURN_GRACE
        if self.recovering and not (chain or may_come or self.placement.best(everyone)):
            self._give_up()
        self._assign(self.placement.wanted, everyone)
        return chain

    def _assign(self, chain: Chain, present: Present) -> None:
        homes = {stage.addr: stage.layers for stage in self.config.stages}
        wanted = standby_layers(chain, present, homes) | {part.addr: part.layers for part in chain}
        busy = self.live.members if self.live else []
        for addr, node in present.items():
            layers = wanted.get(addr)
            if self.members[addr] not in busy:
                layers = layers if layers and node.can_serve(layers) else node.holds
                self.members[addr].assign(layers, self.config.draft)

    def _give_up(self) -> None:
        """Fail the requests that are waiting for the pipeline to form again."""
        self.recovering = False
        self.on_change()

    async def _run_epoch(self, chain: Chain) -> None:
        self.placement.epoch += 1
        members = [self.members[part.addr] for part in chain]
        epoch = self._epoch = Epoch(self.placement.epoch, chain, members, self.arch.hidden, self._changed.set)
        epoch.form()
        while not (epoch.serving or epoch.fault):
            await self._wait_for_change()
            epoch.check(self.config.stall_timeout)
        if served := epoch.serving:
            await self._serve(epoch)
        assert epoch.fault
        if epoch.fault.code not in ("node-lost", "plan-changed", _STALLED.code) and not self._has_stalled():
            await self._handle_fault(epoch.fault, epoch.suspects, served)

    async def _serve(self, epoch: Epoch) -> None:
        self.error, self.recovering, self.has_served = None, True, True
        self._arrived_at = -math.inf
        self.history.note_change(self.placement.chain, epoch.chain)
        self.history.note("serving", f"Serving in epoch {epoch.number}.")
        self.placement.commit(epoch.chain)
        self._share_placement(self.members.values())
        self.on_change()
        while not epoch.fault:
            present = self._present(settling_too=True)
            wanted = self.placement.relieved(self.placement.chain, self._present())
            self._assign(wanted, present)
            if wanted != epoch.chain and self._is_ready_to_form(wanted, present, epoch):
                epoch.end(Finding("plan-changed", "The layers move to other nodes.", "Try again shortly."))
            else:
                await self._wait_for_change()
                epoch.check(self.config.stall_timeout)
        self.on_change()

    def _is_ready_to_form(self, chain: Chain, present: Present, epoch: Epoch) -> bool:
        """Whether only the nodes that now serve would have to load anything for this chain."""
        members = [self.members[part.addr] for part in chain if part.addr in present]
        return len(members) == len(chain) and all(one.loaded or one in epoch.members for one in members)

    async def _handle_fault(self, fault: Finding, suspects: list[str], served: bool) -> None:
        if fault != self.error:
            log.warning("Epoch %d ended: %s", self.placement.epoch, fault)
        self.error = fault
        if fault.code == "link-broken":  # it may simply form again
            return
        if not self.placement.blame(suspects, self._present()):
            self._give_up()
            await asyncio.sleep(0 if served else RETRY_AFTER)
