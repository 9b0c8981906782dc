"""Sharing, preemption, drafts and failover, on simulated stages."""

import random

import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.memory import blocks_for
from flodl_runtime.protocol import SAMPLED
from flodl_runtime.serving.scheduling.scheduler import MAX_BODIES, MAX_REPLAYS

from .simulation import OVERFLOW, SmallModel, job, plain_answer, simulate

TEXT = random.Random(0).choices(range(1000, 50_000), k=3000)


def random_job(rng, context, earlier):
    """Most start as an earlier prompt or its answer did."""
    start = []
    if earlier and rng.random() < 0.8:
        other = rng.choice(earlier)
        start = other.prompt + (plain_answer(other) if OVERFLOW not in other.prompt else [])
        start = start[: rng.choice([len(other.prompt), len(start), 32, 64, rng.randrange(len(start))])]
    tail = rng.choices(range(12), k=rng.choice([0, 1, 1, 5, 5, 5, 40, context])) + [OVERFLOW] * (
        rng.random() < 0.06
    )
    prompt = (start + tail)[: context - 1] or [1]
    most = min(rng.choice([1, 2, 3, 30, context, context]), context - len(prompt))
    return job(prompt, most, rng.choice([(), (), (), (11,)]), rng.choice([0, 0, 1]), rng.randrange(2))


@pytest.mark.slow
def test_whatever_happens_every_request_gets_the_tokens_of_plain_decoding():
    seen = []

    async def scenario(cluster):
        def form():
            blocks = blocks_for(context) + rng.choice([0, 0, 1, 3, 3, 40])
            row, trip = rng.choice([0, 0, 0.1]), rng.choice([0, 2])
            shape = rng.choice([1, 1, 2, 3]), blocks, rng.choice([3, 40, 256])
            cluster.form(*shape, cost=lambda rows: 1 + row * rows, trip=trip)

        jobs, losses = [], 0
        form()
        while len(jobs) < 14:
            roll = rng.random()
            if roll < 0.12:
                jobs += [cluster.ask(random_job(rng, context, jobs)) for _ in range(rng.choice([1, 1, 4]))]
            elif roll < 0.14 and jobs:
                rng.choice(cluster.tasks).cancel()
            elif roll < 0.15 and losses < MAX_REPLAYS:
                losses += 1
                cluster.lose()
            elif roll < 0.4 and not cluster.live:
                form()
            await cluster.step()
            assert cluster.scheduler.running <= cluster.config.max_requests
        if not cluster.live:
            form()
        await cluster.finish()
        for one, answer, task in zip(jobs, cluster.answers, cluster.tasks, strict=True):
            wanted = plain_answer(one)
            assert answer == (list(wanted[: len(answer)]) if task.cancelled() else wanted), f"seed {seed}"
            assert 0 <= one.cached < len(one.prompt)
        totals, steps = cluster.scheduler.totals, cluster.live.steps
        ahead, copies = sum(SAMPLED in one.tokens for one in steps), sum(len(one.copies) for one in steps)
        seen.append((totals.preemptions, totals.accepted, totals.drafted - totals.accepted, ahead, copies))

    for seed in range(100):
        rng = random.Random(seed)
        context = rng.choice([33, 96, 200, 256])
        simulate(scenario, context, rng.choice([1, 3, 64, 64]), rng.random() < 0.8)

    assert min(map(sum, zip(*seen, strict=True))) > 30  # each of them did happen


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("shared", [1, 260, 500, 512])
def test_a_prefix_is_computed_once_for_requests_that_arrive_together(stages, shared):
    async def scenario(cluster):
        epoch = cluster.form(stages, 100, 256)
        jobs = [cluster.ask(job([*TEXT[:shared], number, 5, 6], 1)) for number in range(32)]
        await cluster.finish()
        assert [one.cached for one in jobs] == [0] + [shared] * 31
        assert sum(step.count for step in epoch.steps) == shared + 32 * 3
        assert cluster.answers == list(map(plain_answer, jobs))

    simulate(scenario)


def test_each_conversation_finds_its_last_turn_even_if_another_said_the_same():
    async def scenario(cluster):
        cluster.form(2, 100, 256)
        firsts = [cluster.ask(job(TEXT[:40], most)) for most in (50, 100)]
        firsts.append(cluster.ask(job([*TEXT[:2], 7, 8, 9], 9)))
        await cluster.finish()
        turns = [one.prompt + answer for one, answer in zip(firsts, cluster.answers, strict=True)]
        seconds = [cluster.ask(job([*turn, 77, 78], 1)) for turn in turns]
        await cluster.finish()
        assert [one.cached for one in seconds] == [90, 139, 13]  # an answer's last token was never fed

    simulate(scenario)


def test_repeating_a_request_touches_no_more_of_the_pool():
    async def scenario(cluster):
        epoch = cluster.form(1, 1000, 256)
        for _ in range(20):
            cluster.ask(job(TEXT[:40], 40))
            await cluster.finish()
        assert cluster.scheduler.pool.cached == 3
        assert sum(any(block) for block in epoch.cells) <= 5

    simulate(scenario)


def test_the_prefix_that_was_unused_for_longest_is_evicted_first():
    async def scenario(cluster):
        cluster.form(1, 4, 256)
        cached = []
        for start in (0, 100, 0, 200, 0, 100):
            one = cluster.ask(job(TEXT[start : start + 50], 1))
            await cluster.finish()
            cached.append(one.cached)
        assert cached == [0, 0, 49, 0, 49, 0]

    simulate(scenario, context=128)


@pytest.mark.parametrize("stages", [1, 3])
def test_whole_contexts_in_a_pool_of_one_context_end_in_the_order_of_their_arrival(stages):
    async def scenario(cluster):
        cluster.form(stages, 8, 256)
        jobs, ended = [cluster.ask(job([number], 255)) for number in range(6)], []
        for number, task in enumerate(cluster.tasks):
            task.add_done_callback(lambda _, number=number: ended.append(number))
        await cluster.finish()
        assert cluster.answers == list(map(plain_answer, jobs))
        assert ended[:5] == [0, 1, 2, 3, 4] and 0 < cluster.scheduler.totals.preemptions < 20

    simulate(scenario, context=256)


def test_a_request_that_overflows_fails_alone_and_leaves_nothing_in_the_cache():
    async def scenario(cluster):
        cluster.form(2, 100, 256)
        jobs = [cluster.ask(job([*TEXT[:50], last], 4)) for last in (OVERFLOW, 1, 2)]
        await cluster.finish()
        jobs.append(cluster.ask(job([*TEXT[:50], 3], 4)))
        await cluster.finish()
        assert cluster.answers == ["not-finite", *map(plain_answer, jobs[1:])]
        assert [one.cached for one in jobs] == [0] * 4

    simulate(scenario)


def test_a_request_that_outlives_too_many_pipelines_fails_and_one_that_only_waited_does_not():
    async def scenario(cluster):
        jobs = [cluster.ask(job([number], 3)) for number in range(2)]
        await cluster.step()
        for _ in range(MAX_REPLAYS + 1):
            cluster.form(1, 32, 256)
            cluster.lose()
        cluster.form(1, 32, 256)
        await cluster.finish()
        assert cluster.answers == ["node-lost", plain_answer(jobs[1])]

    simulate(scenario, max_requests=1)


def test_decoding_requests_are_shared_out_so_that_every_stage_has_a_batch():
    async def scenario(cluster):
        epoch = cluster.form(2, 100, 256)
        for number in range(8):
            cluster.ask(job([number], 30))
        await cluster.finish()
        assert {len(step.runs) for step in epoch.steps[10:50]} == {4}

    simulate(scenario, speculation=False)


def test_a_lone_stage_never_waits_for_the_controller_and_computes_nothing_past_the_limit():
    async def scenario(cluster):
        epoch = cluster.form(1, 32, 256, trip=0.5)
        cluster.ask(job([1], 100))
        await cluster.finish()
        assert (len(epoch.steps), cluster.now) == (100, 100.5)

    simulate(scenario, speculation=False)


def test_large_requests_may_run_but_only_so_many_bytes_may_wait():
    async def scenario(cluster):
        place = cluster.scheduler.place
        with place(MAX_BODIES), place(1), pytest.raises(Refusal, match="queue-full"), place(1):
            pass
        with place(1), place(1), place(MAX_BODIES - 2):
            assert cluster.scheduler.waiting == 3

    simulate(scenario, max_requests=2)


def editor(tokens, digest, number):
    """After a prompt of 300 tokens it repeats them, with every 40th replaced."""
    return digest % 1000 + 50_000 if len(tokens) % 40 == 39 else tokens[len(tokens) - 300]


def writer(tokens, digest, number):
    """Its pairs of tokens recur, but what follows them is chance."""
    return digest % 20


def speedup(model, stages, requests=1, **times):
    """How many times as fast decoding is with speculation as without."""

    async def scenario(cluster):
        cluster.form(stages, 1000, 256, **times)
        jobs = [cluster.ask(job(TEXT[start : start + 300], 300)) for start in range(requests)]
        while not cluster.answers[-1]:
            await cluster.step()
        began = cluster.now
        await cluster.finish()
        assert cluster.answers == [plain_answer(one, model) for one in jobs]
        return cluster.now - began

    return simulate(scenario, model=model, speculation=False) / simulate(scenario, model=model)


MACHINES = {
    "a GPU": {"stages": 1, "cost": lambda rows: 5 + rows / 100, "trip": 0.5},
    "a GPU far away": {"stages": 1, "cost": lambda rows: 5 + rows / 100, "trip": 20},
    "CPUs": {"stages": 2, "cost": lambda rows: 25 + 5 * rows},
    "CPUs far apart": {"stages": 2, "cost": lambda rows: 25 + 5 * rows, "trip": 30},
    "slow arithmetic": {"stages": 2, "cost": lambda rows: 30 * rows},
    "slow arithmetic, run ahead": {"stages": 1, "cost": lambda rows: 30 * rows, "trip": 10},
}


@pytest.mark.parametrize(("machine", "least"), list(zip(MACHINES, [6, 3, 2.5, 3.5, 0.97, 0.9], strict=True)))
def test_drafts_save_simulated_time_where_they_can_and_cost_little_elsewhere(machine, least):
    assert speedup(editor, **MACHINES[machine]) > least
    assert speedup(editor, requests=4, **MACHINES[machine]) > min(least, 1.2)
    assert speedup(writer, **MACHINES[machine]) > 0.97


@pytest.mark.parametrize(
    ("machine", "least"), list(zip(MACHINES, [1.8, 2, 1.4, 1.8, 0.95, 0.9], strict=True))
)
def test_a_draft_model_saves_simulated_time_where_it_can_and_costs_little_elsewhere(machine, least):
    times = MACHINES[machine]
    step = times["cost"](1)
    good, wrong, slow = SmallModel(0.85, step / 10), SmallModel(0, step / 10), SmallModel(0.85, step * 3)
    assert speedup(writer, draft=good, **times) > least
    assert speedup(writer, draft=wrong, **times) > 0.9
    assert speedup(writer, draft=slow, **times) > 0.8
    assert speedup(writer, requests=4, draft=slow, **times) > 0.95
    assert speedup(editor, draft=good, **times) > 0.9 * speedup(editor, **times)


@pytest.mark.parametrize("seed", range(20))
def test_a_draft_model_changes_no_answer_as_requests_come_and_go_and_stages_are_lost(seed):
    rng = random.Random(seed)

    async def scenario(cluster):
        def form(has_draft=True):
            draft = SmallModel(rng.choice([0.5, 0.9, 1]), 0.01) if has_draft else None
            cluster.form(rng.choice([1, 2, 3]), 20, rng.choice([8, 64]), draft=draft)

        form()
        jobs, cancelled = [], set()
        for _ in range(25):
            jobs.append(cluster.ask(random_job(rng, 256, jobs)))
            for _ in range(rng.choice([1, 10, 100, 300])):
                await cluster.step()
            if rng.random() < 0.2:
                cancelled.add(len(jobs) - 1)
                cluster.tasks[-1].cancel()
            elif rng.random() < 0.1:
                cluster.lose()
                form(rng.random() < 0.8)
        await cluster.step()
        await cluster.finish()
        for at, one in enumerate(jobs):
            assert at in cancelled or cluster.answers[at] == plain_answer(one)
        return cluster.scheduler.totals.model_accepted

    assert simulate(scenario, context=256) > 0


def test_drafts_stop_while_they_are_wrong_or_dear_and_come_back():
    def model(tokens, digest, number):
        return digest % 20 if 300 < len(tokens) < 600 else len(tokens) % 9

    async def scenario(cluster):
        async def share_drafted(start, stop):
            while len(cluster.answers[0]) < start:
                await cluster.step()
            before = cluster.scheduler.totals.drafted
            while len(cluster.answers[0]) < stop:
                await cluster.step()
            return (cluster.scheduler.totals.drafted - before) / (stop - start)

        def cheap(rows):
            return 25 + 5 * rows

        epoch = cluster.form(2, 100, 256, cost=cheap)
        cluster.ask(job([0], 3000))
        assert await share_drafted(100, 250) > 0.8
        assert await share_drafted(450, 590) < 0.2
        assert await share_drafted(750, 900) > 0.8
        epoch.cost = lambda rows: 30 * rows**1.5
        assert await share_drafted(1500, 1800) < 0.1
        epoch.cost = cheap
        assert await share_drafted(2700, 2900) > 0.8

    simulate(scenario, context=3200, model=model)
