"""Logprobs, penalties and grammars, from a `Completion` down to the engines, against transformers."""

import collections
import gc
import json
import random
from array import array
from dataclasses import replace

import jsonschema
import pytest
import torch
import transformers

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.memory import CACHE_BLOCK, blocks_for
from flodl_runtime.protocol import SAMPLED, Sampling
from flodl_runtime.serving.completion import Completion, SamplingParams, choices
from flodl_runtime.serving.scheduling import masks
from flodl_runtime.serving.scheduling.blocks import BlockPool
from flodl_runtime.serving.scheduling.jobs import draw
from flodl_runtime.serving.text.codec import TextCodec
from flodl_runtime.serving.text.grammar import Grammar, json_rule
from flodl_runtime.stage.gpu.sampling import sample_rows
from flodl_runtime.stage.layers import Stage
from flodl_runtime.stage.sampling import sample

from .generic import opened
from .in_process import run
from .schemas import seeded_schema
from .test_engine import start
from .tiny_types import make_tiny_type

CONTEXT, SLOTS = 1024, 16
GREEDY = SamplingParams(60, 0, 1, 0, seed=1)
TEXT = random.Random(0).choices(range(3, 259), k=700)
LIST = {"type": "array", "items": {"enum": ["ab", "cd", 1234]}, "minItems": 9, "maxItems": 12}


@pytest.fixture(scope="module")
def codec(tiny):
    return TextCodec(tiny, CONTEXT)


@pytest.fixture(scope="module")
def model(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)


@pytest.fixture(scope="module")
def chains(tiny):
    """The model on one stage, and on two."""
    engines = [start(tiny, part, context=CONTEXT, max_requests=SLOTS) for part in [(0, 6), (0, 2), (2, 6)]]
    yield engines[:1], engines[1:]
    for engine in engines:
        engine.close()


def answers(chain, completions):
    async def scenario(pipeline):
        pipeline.form(chain)
        return await pipeline.answer(completions)

    return run(scenario, CONTEXT, SLOTS)


def varied(codec):
    """Requests of every kind. A bias towards a few tokens makes answers repeat, so that drafts are right."""
    few = dict.fromkeys(TEXT[:3], 9.0)
    grammar = Grammar.of_schema(codec, LIST)
    settings = [
        {},
        {"logprobs": 0},
        {"logprobs": 20, "prompt_logprobs": True},
        {"repetition_penalty": 1.4, "logprobs": 2},
        {"repetition_penalty": 0.6, "logit_bias": {TEXT[0]: -100, TEXT[1]: -3}},
        {"frequency_penalty": 0.3, "logit_bias": few, "logprobs": 1},
        {"frequency_penalty": -0.2, "presence_penalty": 1.5},
        {"temperature": 0.8, "min_p": 0.2, "presence_penalty": -2, "logprobs": 3},
        {"temperature": 1, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": few},
        {"grammar": grammar, "max_tokens": 99, "logprobs": 1},
        {"grammar": grammar, "max_tokens": 99, "temperature": 1, "top_k": 40, "frequency_penalty": 0.1},
        {"max_tokens": 0, "prompt_logprobs": True},
    ]
    return [
        Completion(codec, TEXT[: 70 + 9 * at], replace(GREEDY, **one), chat=False)
        for at, one in enumerate(settings)
    ]


def check_logprobs(found, tokens, logits, top):
    wanted = logits.log_softmax(1)
    assert [one.token for one in found] == tokens
    assert [one.logprob for one in found] == pytest.approx(
        wanted[range(len(tokens)), tokens].tolist(), abs=2e-4
    )
    for one, row in zip(found, wanted, strict=False):
        assert [value for _, value in one.top] == pytest.approx(row.topk(top).values.tolist(), abs=2e-4)
        assert [value for _, value in one.top] == pytest.approx(
            [row[at].item() for at, _ in one.top], abs=2e-4
        )


def check_against_transformers(model, completion):
    job, answer = completion.job, completion.token_ids
    prompt, matcher = list(job.prompt), job.grammar and job.grammar.matcher()
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer])).logits[0]
    if job.scores_prompt:
        assert completion.prompt_logprobs[0] == (prompt[0], None, ())
        check_logprobs(completion.prompt_logprobs[1:], prompt[1:], logits, job.top_logprobs or 0)
    if job.top_logprobs is not None:
        check_logprobs(completion.logprobs, answer, logits[len(prompt) - 1 :], job.top_logprobs)
    processors = transformers.LogitsProcessorList()
    if job.logit_bias:
        biases = {(token,): float(bias) for token, bias in job.logit_bias.items()}
        processors.append(transformers.SequenceBiasLogitsProcessor(biases))
    processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(job.repetition_penalty)))
    for at, token in enumerate(answer):
        scores = processors(torch.tensor([prompt + answer[:at]]), logits[None, len(prompt) + at - 1])[0]
        for used, count in collections.Counter(answer[:at]).items():
            scores[used] -= count * job.frequency_penalty + job.presence_penalty
        if matcher:
            scores[torch.tensor(list(matcher.compute_logit_bias()[: len(scores)])) == 0] = -1e9
            matcher.consume_token(token)
        how = Sampling(job.temperature, job.top_p, job.top_k, draw(job.seed, len(prompt) + at), job.min_p)
        assert token == sample(scores, how)


@pytest.mark.parametrize("on_card", [False, True])
def test_logprobs_penalties_and_masks_are_those_of_transformers(codec, model, chains, monkeypatch, on_card):
    if on_card:
        monkeypatch.setattr(Stage, "pick", staticmethod(sample_rows))
    completions = varied(codec)
    texts = answers(chains[1], completions)
    assert [len(one.token_ids) for one in completions[:9]] == [60] * 9
    assert (texts[-1], completions[-1].token_ids, completions[-1].finish_reason) == ("", [], "length")
    for one in completions:
        check_against_transformers(model, one)
    for text in texts[9:11]:
        jsonschema.validate(json.loads(text), LIST)


@pytest.mark.parametrize("slow", [False, True])
def test_failovers_preemption_drafts_and_running_ahead_change_no_answer(
    codec, model, chains, monkeypatch, slow
):
    monkeypatch.setattr(masks, "SLOW", -1 if slow else 60)
    rng, epochs = random.Random(1), []

    async def scenario(pipeline):
        def form():
            epochs.append(pipeline.form(chains[len(epochs) % 2], blocks_for(256) + 8, rng.choice([24, 256])))

        def sometimes_fail_over():
            if len(epochs[-1].steps) > 50 and len(epochs) < 4:
                pipeline.lose()
                form()

        for group in (varied(codec), *([one] for one in varied(codec)[2:])):
            form()
            await pipeline.answer(group, sometimes_fail_over)
            for one in group:
                check_against_transformers(model, one)
                assert one.finish_reason == ("stop" if one.job.grammar else "length")
        return pipeline.scheduler.totals

    totals = run(scenario, 256, SLOTS)
    assert totals.preemptions and 0 < totals.accepted < totals.drafted
    alone = [step for epoch in epochs for step in epoch.steps if len(step.runs) == 1 and step.runs[0].extras]
    ahead = [step.runs[0].extras for step in alone if SAMPLED in step.tokens]
    drafted = [step.runs[0].extras for step in alone if len(step.runs[0].sampling) > 1]
    for kind in (ahead, drafted):
        assert any(one.penalized for one in kind)
    assert any(one.masked for one in ahead + drafted) != slow


def test_a_recurrent_model_of_the_generic_family_takes_the_same_settings(codec, tmp_path):
    model = make_tiny_type(tmp_path, "lfm2", eos_token_id=None, max_position_embeddings=512)
    arch, completions = opened(tmp_path).model.architecture, varied(codec)[2:]
    engine = start(tmp_path, (0, arch.layers), architecture=arch, context=256, max_requests=SLOTS)

    async def scenario(pipeline):
        pipeline.arch = arch
        pipeline.form([engine])
        await pipeline.answer(completions)

    run(scenario, 256, SLOTS)
    engine.close()
    for one in completions:
        assert one.finish_reason == ("stop" if one.job.grammar else "length")
        check_against_transformers(model, one)


def test_a_long_prompt_is_scored_though_it_is_cached_and_the_pipeline_is_lost_half_way(codec, model, chains):
    scored = replace(GREEDY, max_tokens=0, logprobs=20, prompt_logprobs=True)
    first, second, third = (Completion(codec, TEXT, one, chat=False) for one in (GREEDY, scored, scored))

    async def scenario(pipeline):
        def fail_over_once():
            if pipeline.live is epoch and len(third.prompt_logprobs) > 300:
                pipeline.lose()
                pipeline.form(chains[1])

        epoch = pipeline.form(chains[0])
        for one in (first, second, third):
            await pipeline.answer([one], fail_over_once)
        assert pipeline.live is not epoch

    run(scenario, CONTEXT, SLOTS)
    for one in (second, third):
        check_against_transformers(model, one)


def test_choices_run_together_on_one_computation_of_their_prompt(codec, model, chains):
    sampling = replace(GREEDY, max_tokens=9, temperature=1, logprobs=1, prompt_logprobs=True)
    completions = choices(codec, TEXT[:300], sampling, 4, chat=False)

    async def scenario(pipeline):
        epoch = pipeline.form(chains[0])
        assert len(set(await pipeline.answer(completions))) == 4
        return epoch.steps

    steps = run(scenario, CONTEXT, SLOTS, speculation=False)
    assert sum(step.count for step in steps) == 299 + 4 * 9 and max(len(step.runs) for step in steps) == 4
    for one in completions:
        check_against_transformers(model, one)
        assert len(one.prompt_logprobs) == 300


def test_no_more_than_16_choices_are_ahead_of_another_request(codec, chains):
    completions, ahead = choices(codec, TEXT[:3], replace(GREEDY, max_tokens=2), 40, chat=False), []

    async def scenario(pipeline):
        scheduler = pipeline.scheduler
        pipeline.form(chains[0])
        await pipeline.answer(completions, lambda: ahead.append(scheduler.running + len(scheduler._queue)))

    run(scenario, CONTEXT, SLOTS)
    assert max(ahead) == 16
    assert [one.token_ids for one in completions] == [completions[0].token_ids] * 40


def test_a_prefix_is_shared_only_within_its_scope(codec, chains):
    def asked(*scopes):
        return [Completion(codec, TEXT[:70], replace(GREEDY, cache_salt=one), chat=False) for one in scopes]

    async def scenario(pipeline):
        pipeline.form(chains[0])
        for completions, cached in [(asked("a", "b", "b"), [0, 0, 69]), (asked("c", "a"), [0, 69])]:
            await pipeline.answer(completions)
            assert [one.job.cached for one in completions] == cached

    run(scenario, CONTEXT, SLOTS)


def test_a_scope_is_forgotten_with_its_last_cached_block():
    pool, tokens = BlockPool(2), array("i", TEXT[:CACHE_BLOCK])
    for scope in map(str, range(100)):
        table = pool.open(pool.find(tokens, scope), len(tokens), [], private=False)
        pool.publish(table, tokens, len(tokens))
        pool.close(table)
    gc.collect()
    assert sorted(pool._roots) == ["98", "99"]
    assert [pool.find(tokens, scope).length for scope in ("97", "98")] == [0, CACHE_BLOCK]


def test_min_tokens_holds_the_end_back_whatever_is_drafted_but_not_that_of_whole_json(codec, chains):
    eager = replace(GREEDY, logit_bias={TEXT[0]: 100, TEXT[1]: 50}, stop_token_ids=[TEXT[0]], min_tokens=20)
    whole = replace(GREEDY, min_tokens=20, grammar=Grammar.of_schema(codec, {"const": 7}))
    for chain in chains:
        first, second = (Completion(codec, [TEXT[1]] * 40, one, chat=False) for one in (eager, whole))
        answers(chain, [first])
        assert (first.token_ids, first.finish_reason) == ([TEXT[1]] * 20 + [TEXT[0]], "stop")
        assert (answers(chain, [second]), second.finish_reason) == (["7"], "stop")


@pytest.mark.parametrize(
    "wrong",
    [{"logit_bias": {259: 1}}, {"logit_bias": {-1: 1}}, {"logprobs": 21}, {"repetition_penalty": 1e-99}],
)
def test_what_would_end_a_stage_is_refused(codec, wrong):
    with pytest.raises(Refusal, match="bad-request"):
        Completion(codec, TEXT, replace(GREEDY, **wrong), chat=False)


def constrained(codec, schema, **settings):
    sampling = replace(
        GREEDY, **{"max_tokens": None, "grammar": Grammar.of_schema(codec, schema), **settings}
    )
    return Completion(codec, TEXT[:5], sampling, chat=True)


def test_200_seeded_schemas_give_200_valid_answers(codec, chains):
    schemas = list(map(seeded_schema, range(200)))
    completions = [constrained(codec, one, temperature=at % 2, seed=at) for at, one in enumerate(schemas)]
    for schema, text in zip(schemas, answers(chains[0], completions), strict=True):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert {one.finish_reason for one in completions} == {"stop"}


def test_white_space_and_numbers_end_even_if_the_model_wants_nothing_else(codec, chains):
    def liking(characters):
        return {token: 100.0 - 20 * at for at, token in enumerate(codec.encode(characters))}

    pair = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    cases = [
        (pair, " \n\tt", "[true, true]"),
        ({"type": "integer"}, "7", "7" * 80),
        ({"type": "number", "minimum": 1, "maximum": 2}, ".1", "1." + "1" * 24),
        ({"type": "number"}, "e1", "1e111"),
        ({"type": "string", "maxLength": 90}, "7", f'"{"7" * 90}"'),
        ({"type": "string", "pattern": "^[0-9a-f]{90}$"}, "0", f'"{"0" * 90}"'),
    ]
    completions = [constrained(codec, schema, logit_bias=liking(liked)) for schema, liked, _ in cases]
    assert answers(chains[0], completions) == [wanted for _, _, wanted in cases]


def test_an_answer_that_max_tokens_cuts_is_not_made_to_look_whole(codec, chains):
    whole, cut = constrained(codec, LIST), constrained(codec, LIST, max_tokens=12)
    texts = answers(chains[0], [whole, cut])
    assert (texts[1], cut.finish_reason) == (texts[0][:12], "length")


def test_a_lark_grammar_may_hold_special_tokens_and_json(codec, chains):
    grammar = Grammar(codec, f"start: /[a-z]{{3}}/ <[1]> value\nvalue: {json_rule({'const': [True]})}")
    completion = Completion(codec, TEXT[:5], replace(GREEDY, grammar=grammar, ignore_eos=True), chat=False)
    [text] = answers(chains[1], [completion])
    assert (completion.token_ids[3], text[3:], completion.finish_reason) == (1, "[true]", "stop")


def test_a_grammar_that_cannot_go_on_fails_its_request_and_no_other(codec, chains):
    async def scenario(pipeline):
        pipeline.form(chains[0])
        endless = Grammar(codec, 'start: "abc" loop\nloop: loop "x"')
        stuck = Completion(codec, TEXT[:5], replace(GREEDY, grammar=endless), chat=True)
        assert await pipeline.answer([stuck]) == "unsupported-schema"
        assert await pipeline.answer([constrained(codec, {"const": 5})]) == ["5"]

    run(scenario, CONTEXT, SLOTS)
