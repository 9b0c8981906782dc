"""The pipelines behind one controller, and how it takes up a new plan without disturbing those that stay."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flodl_modules.module_utils.base.files import modified_at
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.install.release import require_intact_settings
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.memory import CACHE_BLOCK

from ..control import clock
from ..control.membership import Refusals
from ..process import log
from ..protocol import Message
from ..settings import Settings
from .cluster.cluster import Cluster
from .cluster.config import PipelineConfig, pipeline_settings
from .cluster.member import StageMember
from .scheduling.jobs import ScheduledRequest
from .scheduling.scheduler import Scheduler
from .text.codec import TextCodec
from .text.grammar import compiler_for

DRAIN_SECONDS = 20.0  # a drain lapses after so long, in case its deploy dies
TOKENS_PER_REQUEST = 128  # a copy with one more request must save so many prompt tokens to be chosen
_LOOK_AGAIN = 0.5


class Loaded(NamedTuple):
    """A pipeline's settings, with its model's small files read."""

    config: PipelineConfig
    arch: Architecture
    codec: TextCodec


def load(settings: Settings, running: Sequence[Pipeline] = ()) -> list[Loaded]:
    """Each pipeline of a controller's settings. Copies of a model share one tokenizer."""
    codecs = {one.config.text_identity: one.codec for one in running}
    loaded = []
    for one in pipeline_settings(settings):
        config = PipelineConfig.parse(one)
        if config.text_identity not in codecs:
            codecs[config.text_identity] = TextCodec(config.model_dir, config.context)
        codec = codecs[config.text_identity]
        arch = one.section("model").architecture(codec.config)
        codec.config["vocab_size"] = arch.vocab  # a config may leave it to a default, or to its text part
        if isinstance(arch, Description) and arch.embedding and not codec.embedding:
            codec.embed_with(arch.embedding, arch.width)
        if not codec.embedding:
            compiler_for(codec)  # now, and not at the first schema, which would pause the answers under way
        if config.chain and config.chain[-1].layers[1] != arch.layers:
            raise one.wrong("stages", f"nodes that cover the model's {arch.layers} layers")
        loaded.append(Loaded(config, arch, codec))
    return loaded


class Pipeline:
    """One copy of one model: its nodes, its queue and its tokenizer."""

    def __init__(self, loaded: Loaded, position: int) -> None:
        self.codec = loaded.codec
        self.cluster = Cluster(loaded.config, loaded.arch, position)
        self.scheduler = Scheduler(self.cluster)
        self.is_awaited = False  # a deploy is bringing it up, so requests wait until it first serves
        self.drain_until = 0.0
        self._answering = 0

    @property
    def config(self) -> PipelineConfig:
        return self.cluster.config

    @property
    def load(self) -> int:
        """The requests that it has yet to finish, with those that came over from a lost copy."""
        return max(self._answering, self.scheduler.running)

    @property
    def is_draining(self) -> bool:
        return clock.now() < self.drain_until

    @property
    def takes_requests(self) -> bool:
        return self.cluster.serving and not self.is_draining

    @property
    def is_changing(self) -> bool:
        """Whether a deploy is replacing it, or is getting on with bringing it up."""
        is_moving = clock.now() - self.cluster.progress_at < self.config.stall_timeout
        return self.is_draining or (self.is_awaited and not self.cluster.has_served and is_moving)

    @contextlib.contextmanager
    def answering(self, size: int) -> Iterator[None]:
        """Hold a place for a request of so many bytes, which counts as load."""
        with self.scheduler.place(size):
            self._answering += 1
            try:
                yield
            finally:
                self._answering -= 1


def best_copy(copies: Sequence[Pipeline], prompt: Sequence[int], scope: str) -> Pipeline | None:
    """The one that should answer this prompt, among those that take requests."""
    ready = [one for one in copies if one.takes_requests]
    if len(ready) < 2:
        return next(iter(ready), None)
    return min(ready, key=functools.partial(_cost, array("i", prompt), scope))


def _cost(prompt: array[int], scope: str, copy: Pipeline) -> tuple[bool, int, int]:
    """First whether the request would have to wait, then the copy's load against the prefix that it holds.

    The part of a prefix that running requests use, such as a system prompt, only breaks ties. It is worth
    computing on every copy, and would otherwise draw all requests to the first that had it.
    """
    if (pool := copy.scheduler.pool) is None:
        return True, TOKENS_PER_REQUEST * copy.load, 0
    prefix = pool.find(prompt[:-1], scope)
    is_full = copy.load >= copy.config.max_requests or pool.need(prefix, len(prompt)) > pool.available
    idle = 0 if is_full else CACHE_BLOCK * sum(not block.users for block in prefix.whole)
    return is_full, TOKENS_PER_REQUEST * copy.load - idle, -prefix.length


class Pipelines:
    """All pipelines, in the cluster file's order. Each node's messages go to the pipeline that plans it."""

    def __init__(self, loaded: Sequence[Loaded]) -> None:
        self.refusals = Refusals()
        self.refused_plan: dict[str, Any] | None = None  # a release that could not be taken up, and why
        self._refused_file: tuple[Path, float] | None = None
        self._tasks: dict[Pipeline, asyncio.Task[None]] = {}
        self._owners: dict[StageMember, Cluster] = {}
        self._taking_up = asyncio.Lock()
        # It is replaced whole, as the threads that parse requests read it.
        self.all = tuple(self._start(one, position) for position, one in enumerate(loaded))

    @property
    def config(self) -> PipelineConfig:
        """For the settings that are the controller's own, and so the same in every pipeline."""
        return self.all[0].config

    @property
    def held(self) -> bool:
        """Whether a deploy is restarting nodes."""
        return any(one.cluster.placement.held for one in self.all)

    @property
    def members(self) -> list[StageMember]:
        return [member for one in self.all for member in one.cluster.members.values()]

    def of_node(self, addr: str) -> Pipeline | None:
        return next((one for one in self.all if one.config.planned(addr)), None)

    def hold(self) -> None:
        for one in self.all:
            one.cluster.placement.hold(one.config.stall_timeout)
            if one.is_draining:
                one.drain_until = clock.now() + max(one.config.stall_timeout, DRAIN_SECONDS)

    def drain(self, addr: str) -> None:
        """Give the pipeline with this node no new requests for a short while."""
        if pipeline := self.of_node(addr):
            pipeline.drain_until = clock.now() + DRAIN_SECONDS

    def release(self) -> None:
        for one in self.all:
            one.cluster.placement.release()
            one.drain_until = 0.0

    def fail_back(self) -> None:
        """Return each pipeline that can to its plan, and then refuse for those that cannot."""
        findings: list[Finding] = []
        for one in self.all:
            try:
                one.cluster.fail_back()
            except Refusal as refusal:
                findings += refusal.findings
        if findings:
            raise Refusal(findings)

    async def admit(self, node: Message) -> StageMember:
        await self._take_up_plan()  # a node of a new release may dial before the next look
        pipeline = self.of_node(node["addr"]) or self.all[0]
        member = await pipeline.cluster.admit(node)
        self._owners[member] = pipeline.cluster
        if pipeline not in self.all:
            member.drop("its pipeline was replaced")
        return member

    def hear(self, member: StageMember, message: Message) -> None:
        if message["type"] != "served":
            self._owners[member].hear(member, message)
            return
        self._owners[member].take_over(message["record"])
        for one in self.all:
            one.cluster.expect_arrivals()

    def remove(self, member: StageMember, why: str) -> None:
        self._owners.pop(member).membership.remove(member, why)

    async def run(self) -> None:
        """Keep to the active release's plan, until a pipeline's task fails."""
        while True:
            done, _ = await asyncio.wait(self._tasks.values(), timeout=_LOOK_AGAIN)
            for task in (task for task in done if not task.cancelled()):
                task.result()
            await self._take_up_plan()

    def _start(self, loaded: Loaded, position: int) -> Pipeline:
        pipeline = Pipeline(loaded, position)
        cluster = pipeline.cluster  # a hook that held the pipeline would keep its tokenizer for ever
        cluster.membership.refusals = self.refusals
        cluster.capacity.others = functools.partial(self._promised, cluster)
        pipeline.scheduler.other_copy = functools.partial(self._other_copy, cluster)
        self._tasks[pipeline] = asyncio.create_task(cluster.keep_formed())
        return pipeline

    def _other_copy(self, lost: Cluster, request: ScheduledRequest) -> Scheduler | None:
        """Where a request goes on when its pipeline has stopped serving."""
        model, names = (lost.config.text_identity, lost.config.signature), set(lost.config.served_as)
        copies = [
            one
            for one in self.all
            if (one.config.text_identity, one.config.signature) == model
            and names.intersection(one.config.served_as)
        ]
        chosen = best_copy(copies, request.tokens, request.job.cache_scope)
        return chosen.scheduler if chosen else None

    def _promised(self, asking: Cluster, host: str) -> int:
        others = (one.cluster for one in self.all if one.cluster is not asking)
        return sum(other.capacity.promised(host, other.members.values()) for other in others)

    async def _take_up_plan(self) -> None:
        """Adopt the plan of the host's active release, unless that restarts this process."""
        async with self._taking_up:
            if not (found := self._new_plan()):
                return
            file, settings = found

            def read() -> list[Loaded]:
                require_intact_settings(file)
                return load(settings, self.all)

            release = settings.text("release")
            try:
                loaded = await asyncio.to_thread(read)
            except Refusal as refusal:
                log.error("Cannot take up the plan of release %s: %s", release, refusal)
                self.refused_plan = {"release": release, "fault": refusal.findings[0].to_json()}
                self._refused_file = file, modified_at(file)
            else:
                log.info("Taking up the plan of release %s.", release)
                self._follow(loaded)

    def _new_plan(self) -> tuple[Path, Settings] | None:
        if self.config.plan_file is None:
            return None
        file = self.config.plan_file.resolve()
        if (file, modified_at(file)) == self._refused_file:
            return None
        self.refused_plan = self._refused_file = None
        with contextlib.suppress(Refusal):  # a release without this controller is about to stop it
            settings = Settings.read(file)
            if settings.text("release") != self.config.release:
                config = PipelineConfig.parse(pipeline_settings(settings)[0])
                return (file, settings) if config.same_controller(self.config) else None
        return None

    def _follow(self, loaded: Sequence[Loaded]) -> None:
        """A pipeline that stays goes on with what it serves, until the nodes of its new plan are here."""
        held, kept = self.held, _matched([one.config for one in loaded], self.all)
        gone = [one for one in self.all if one not in kept.values()]
        for position, pipeline in kept.items():
            pipeline.cluster.follow(loaded[position].config, position)
        self.all = tuple(kept.get(at) or self._start(one, at) for at, one in enumerate(loaded))
        for pipeline in gone:
            self._tasks.pop(pipeline).cancel()
            pipeline.cluster.close()
        for pipeline in self.all:
            pipeline.is_awaited |= pipeline not in kept.values()
            for addr, member in pipeline.cluster.members.items():
                if self.of_node(addr) not in (None, pipeline):
                    member.drop("it belongs to another pipeline now")
        if held:
            self.hold()


def _matched(configs: Sequence[PipelineConfig], running: Sequence[Pipeline]) -> dict[int, Pipeline]:
    """By position, the running pipeline that can follow each config. Those that share nodes pair first."""
    pairs = [
        (sum(bool(config.planned(stage.addr)) for stage in one.config.stages), position, one)
        for position, config in enumerate(configs)
        for one in running
        if config.same_pipeline(one.config)
    ]
    matched: dict[int, Pipeline] = {}
    for _, position, one in sorted(pairs, key=lambda pair: -pair[0]):
        if position not in matched and one not in matched.values():
            matched[position] = one
    return matched
