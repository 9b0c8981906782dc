"""The real scheduler on real engines, in one process, so that a test decides when each step ends."""

import asyncio
import collections
import functools
from unittest import mock

from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.control import clock
from flodl_runtime.protocol import MAX_MESSAGE, MaskTable, Step, decode, encode
from flodl_runtime.serving.completion import together
from flodl_runtime.serving.metrics import Metrics

from .simulation import Simulation, Stages


class Engines(Stages):
    """An epoch. All that it is told and that it answers passes through the protocol's JSON."""

    def __init__(self, cluster, engines, blocks, chunk):
        super().__init__(cluster, len(engines), blocks, chunk)
        self.mask_messages = []
        self._engines, self._table, self._masks, self._scores = engines, MaskTable(), collections.deque(), []

    def send_masks(self, masks):
        self.mask_messages.append(encode("masks", masks=masks))
        self._masks.append(list(map(self._table.unpack, decode(self.mask_messages[-1])["masks"])))

    def masks(self):
        return self._masks.popleft()

    def report(self, scores):
        message = encode("scores", scores=scores)
        assert len(message) < MAX_MESSAGE
        self._scores += decode(message)["scores"]

    @property
    def can_finish(self):
        runs = self.flights[0][0].runs if self.flights else []
        return runs and (self._masks or not any(run.extras and run.extras.masked for run in runs))

    def finish_one(self):
        (step, done, seconds, at), result = self.flights.popleft(), None
        self._cluster.now = max(self._cluster.now, at)
        for engine in self._engines:
            part = step.to_json(first=engine is self._engines[0], last=engine is self._engines[-1])
            part = Step.from_json(decode(encode("step", step=part))["step"])
            result = engine.thread.call(functools.partial(engine.run, part, result, self))
        scores, self._scores = self._scores, []
        done(result, seconds, None, scores)


class Pipeline(Simulation):
    def form(self, engines, blocks=None, chunk=256):
        self.live = Engines(self, engines, blocks or min(one.blocks for one in engines), chunk)
        self.on_change()
        return self.live

    async def answer(self, completions, meanwhile=lambda: None):
        """Each one's text, or the code of a refusal. `meanwhile` is called after each step."""
        texts = [""] * len(completions)

        async def collect():
            with Metrics(dict).request("/test", {}) as meter:
                async for index, piece in together(completions, self.scheduler, meter):
                    texts[index] += piece

        task = asyncio.create_task(collect())
        async with asyncio.timeout(240):
            while not task.done() or self.live.flights:
                await asyncio.sleep(0 if self.live.can_finish else 0.0002)
                if self.live.can_finish:
                    self.live.finish_one()
                    meanwhile()
        try:
            task.result()
        except Refusal as refusal:
            return refusal.findings[0].code
        assert (self.scheduler.running, self.scheduler.pool.available) == (0, self.scheduler.pool.size)
        return texts


def run(scenario, context, max_requests, speculation=True):
    """Run `await scenario(pipeline)`."""
    pipeline = Pipeline(context, max_requests, speculation, None)
    with mock.patch.object(clock, "now", lambda: pipeline.now):
        return asyncio.run(scenario(pipeline))
