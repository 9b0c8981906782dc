"""Parts of a pipeline's controller, in this process."""

import asyncio
import gc
import json
import shutil
import weakref
from types import SimpleNamespace

from flodl_runtime.control.membership import Member
from flodl_runtime.serving import completion
from flodl_runtime.serving.completion import SamplingParams, choices, together
from flodl_runtime.serving.metrics import Metrics
from flodl_runtime.serving.pipelines import Pipelines, load
from flodl_runtime.serving.router import Router
from flodl_runtime.serving.text import grammar
from flodl_runtime.serving.text.codec import TextCodec
from flodl_runtime.settings import Settings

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


def test_a_models_vocabulary_is_indexed_as_it_loads_and_freed_once_it_is_replaced(tiny, tmp_path):
    file, other = tmp_path / "plan.json", shutil.copytree(tiny, tmp_path / "other")
    (tmp_path / "token").write_text("token")
    paths = {name: str(tmp_path / name) for name in ("state_dir", "fault_file")}
    paths |= {"token_file": str(tmp_path / "token"), "plan_file": str(file)}
    stage = {"addr": "a:1", "host": "a", "layers": [0, 6], "precision": "f32", "device": "cpu"}
    plan = {"cluster": "lab", "bind": "127.0.0.1", "port": 1, "names": [], "stages": [stage], **paths}
    plan |= {"stall_timeout": 60, "context": 64, "max_requests": 1}

    def activate(model):
        identity = {"name": "test", "signature": model.name, "dir": str(model)}
        file.write_text(json.dumps({**plan, "release": model.name, "model": identity}))

    async def scenario():
        activate(tiny)
        pipelines = Pipelines(load(Settings.read(file)))
        router, codec = Router(pipelines), pipelines.all[0].codec
        kept = weakref.ref(codec.tokenizer), weakref.ref(grammar._compilers[codec])
        assert router.choose(router.find("test"), [1], "") and codec.decoder([70]).push(71)
        del codec
        activate(other)
        await pipelines._take_up_plan()
        return [one() for one in kept]

    gc.disable()  # the controller freezes what it has at its start, so no cycle of that is collected
    try:
        assert asyncio.run(scenario()) == [None, None]
    finally:
        gc.enable()
