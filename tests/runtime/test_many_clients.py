"""One real stage with a pool of few blocks, against transformers' own decoding."""

import contextlib
import http.client
import json
import random

import pytest
import torch
import transformers

from flodl_deploy.workloads.pipeline.view import show as print_pipeline

from .rig import API_KEY, Rig
from .test_openai import figures
from .tiny import make_tiny_model

pytestmark = pytest.mark.slow
CONTEXT, RUNNING = 256, 8
TEXT = random.Random(0).choices(range(3, 259), k=CONTEXT)


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    """With so little memory, the stage's pool has its least size."""
    with Rig(tmp_path_factory.mktemp("many"), tiny, [0, 6], context=CONTEXT, max_requests=RUNNING) as rig:
        yield rig.start(max_ram=1)
        assert "Traceback" not in rig.controller.log


def send(rig, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    connection = http.client.HTTPConnection("127.0.0.1", rig.port, timeout=180)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {API_KEY}"})
    return connection


def reply(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        assert response.status == 200
        return json.load(response)


def together(rig, prompts, max_tokens):
    """No request makes progress until all have come."""
    with rig.stages[0].frozen():
        connections = [send(rig, prompt, max_tokens) for prompt in prompts]
        rig.state(lambda state: state["requests"]["running"] + state["requests"]["waiting"] == len(prompts))
    return list(map(reply, connections))


def expected(model, prompts, count):
    """Each greedy answer's text, or None where two logits came so close that rounding could swap them."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    tokens, options = torch.tensor(prompts), {"return_dict_in_generate": True, "output_logits": True}
    output = network.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)
    answers, best = output.sequences[:, -count:], torch.stack(output.logits).topk(2).values
    texts = transformers.AutoTokenizer.from_pretrained(model).batch_decode(answers, skip_special_tokens=True)
    clear = (best[..., 0] - best[..., 1]).amin(0) > 1e-4
    assert clear.sum() > len(prompts) / 2
    return [text if sure else None for text, sure in zip(texts, clear, strict=True)]


def assert_as_expected(rig, prompts, count, answers):
    for answer, text in zip(answers, expected(rig.model, prompts, count), strict=True):
        assert answer["usage"]["completion_tokens"] == count
        assert text in (None, answer["choices"][0]["text"])


def test_requests_that_arrive_together_compute_their_prefix_once(rig):
    prompts = [[*TEXT[:150], 3 + number, 4] for number in range(32)]

    answers = together(rig, prompts, 6)

    cached = sorted(one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in answers)
    assert cached == [0] + [150] * 31
    assert_as_expected(rig, prompts, 6, answers)


def test_requests_that_outgrow_the_pool_are_preempted_and_get_the_same_answers(rig, capsys):
    prompts = [TEXT[number : number + 10] for number in range(1, RUNNING + 1)]

    answers = together(rig, prompts, 100)

    assert_as_expected(rig, prompts, 100, answers)
    state, shown = rig.state(), figures(rig)
    cache = state["cache"]
    assert cache["used"] == 0 < cache["cached"] <= cache["blocks"] == shown["flodl_cache_blocks",]
    assert 0 < cache["preemptions"] == shown["flodl_preemptions_total",]
    assert shown["flodl_accepted_tokens_total",] <= shown["flodl_drafted_tokens_total",]
    print_pipeline(state)
    assert f"KV cache: 0 of {cache['blocks'] * 32} tokens in use" in capsys.readouterr().out


def test_a_burst_of_many_times_max_requests_is_answered(rig):
    answers = together(rig, [[3 + number % 200] for number in range(300)], 2)
    assert [one["usage"]["completion_tokens"] for one in answers] == [2] * 300


def test_drafts_are_verified_and_change_no_token(tmp_path):
    """A model that sees only its last two tokens soon goes round in a loop."""
    model = make_tiny_model(
        tmp_path / "model", num_hidden_layers=1, eos_token_id=None, sliding_window=2, family="mistral"
    )
    with Rig(tmp_path / "rig", model, [0, 1], context=1024) as rig:
        rig.start()
        answer = reply(send(rig, TEXT[:10], 1000))
        drafts = rig.state()["drafts"]
    assert 0 < drafts["accepted"] <= drafts["drafted"]
    assert_as_expected(rig, [TEXT[:10]], 1000, [answer])
