"""Parts of a pipeline's controller, in this process."""

import asyncio
from types import SimpleNamespace

from flodl_runtime.control.membership import Member
from flodl_runtime.serving import completion
from flodl_runtime.serving.completion import SamplingParams, choices, together
from flodl_runtime.serving.metrics import Metrics
from flodl_runtime.serving.text.codec import TextCodec

from .simulation import simulate


def test_a_members_answer_counts_though_the_heartbeat_is_checked_at_that_moment():
    async def scenario():
        member = Member("a", "one")
        asking = asyncio.create_task(member.answers(60))
        await member.outbox.get()
        await asyncio.sleep(0)
        member.heard.set()
        member.heard.clear()
        return await asking

    assert asyncio.run(scenario())


def test_the_time_between_tokens_is_measured_within_each_choice(tiny, monkeypatch):
    sampling, metrics = SamplingParams(10, 0, 1, 0, seed=1), Metrics(dict)
    completions = choices(TextCodec(tiny, 1024), [5, 6], sampling, 4, chat=False)

    async def scenario(cluster):
        async def collect():
            with metrics.request("/test", {}) as meter:
                return [piece async for piece in together(completions, cluster.scheduler, meter)]

        monkeypatch.setattr(completion, "time", SimpleNamespace(monotonic=lambda: cluster.now))
        cluster.form(1, 32, 256)  # each step takes a second
        task = asyncio.create_task(collect())
        while not task.done():
            for _ in range(20):  # turns of the event loop, in which every choice takes its token
                await asyncio.sleep(0)
            await cluster.step()

    simulate(scenario, speculation=False)
    found = {one.name: one.value for one in metrics.inter_token.collect()[0].samples}
    assert found["flodl_inter_token_seconds_sum"] == found["flodl_inter_token_seconds_count"] == 4 * 9
