"""OpenAI's routes, /health and /metrics on a running cluster, asked by OpenAI's own client."""

import contextlib
import http.client
import json
import socket

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from flodl_modules.module_utils.base.client import MAX_BODY
from flodl_modules.module_utils.base.proof import client_key
from flodl_runtime.serving.scheduling.scheduler import MAX_WAITING

from .rig import API_KEY as KEY
from .rig import TOKEN, Rig

HI = [{"role": "user", "content": "Hi"}]
RENDERED = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:deprecated"),  # as the client calls /v1/completions
]
NO_SPECIAL = dict.fromkeys("012", -100)
ENDLESS = {"prompt": "Hello", "max_tokens": 8000}


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    settings = {"context": 8192, "speculation": False}  # drafts could end an endless answer before its fault
    with Rig(tmp_path_factory.mktemp("openai"), tiny, [0, 6], **settings) as rig:
        yield rig.start()
        assert "Traceback" not in rig.controller.log


@pytest.fixture(scope="module")
def client(rig):
    url = f"http://127.0.0.1:{rig.port}/v1"
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
        yield client


def chat(client, **options):
    """A random model ends its turn at random, so that is ignored unless `extra_body` is given."""
    usual = {"model": "test", "messages": HI, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
    return client.chat.completions.create(**{**usual, **options})


def complete(client, **options):
    return client.completions.create(**{"model": "test", "prompt": "Hello", **options})


def said(client, **options):
    return chat(client, **options).choices[0].message.content


def send(rig, method, path, body=None, headers=None):
    headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
    connection = http.client.HTTPConnection("127.0.0.1", rig.port, timeout=30)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
    return connection


def fetch(rig, *request, **options):
    with contextlib.closing(send(rig, *request, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def figures(rig):
    families = text_string_to_metric_families(fetch(rig, "GET", "/metrics")[2])
    samples = [sample for family in families for sample in family.samples]
    return {(one.name, *dict(sorted(one.labels.items())).values()): one.value for one in samples}


def idle(rig):
    return rig.state(lambda state: state["requests"]["running"] == state["requests"]["waiting"] == 0)


def test_a_chat_is_what_our_own_client_gets_in_openais_shape(rig, client):
    *_, native = rig.client.generate(messages=HI, max_tokens=12, temperature=1.0, seed=5)
    raw = client.chat.completions.with_raw_response.create(model="test", messages=HI, max_tokens=12, seed=5)

    answer = ChatCompletion.model_validate_json(raw.text, strict=True)
    assert (answer.choices[0].message.content, answer.model) == (native["text"], "test")
    assert (answer.choices[0].finish_reason, answer.id[:9]) == ("length", "chatcmpl-")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (21, 12, 33)


def test_a_stream_has_the_role_first_then_whole_characters_then_the_reason_and_the_usage(rig, client):
    options = {"max_tokens": 200, "seed": 3, "temperature": 2}
    body = {"messages": HI, "stream": True, "stream_options": {"include_usage": True}, **options}
    _, headers, text = fetch(rig, "POST", CHAT, {**body, "ignore_eos": True})
    *frames, done = [line for line in text.split("\n\n") if line.startswith("data: ")]
    first, *middle, reason, usage = [ChatCompletionChunk.model_validate_json(one[6:]) for one in frames]

    whole = said(client, **options)
    assert (headers.get_content_type(), done) == ("text/event-stream", "data: [DONE]")
    assert (first.choices[0].delta.role, reason.choices[0].finish_reason) == ("assistant", "length")
    assert (usage.choices, usage.usage.completion_tokens, reason.usage) == ([], 200, None)
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == whole
    native = rig.ask(RENDERED, **options)
    assert whole == Tokenizer.from_file(str(rig.model / "tokenizer.json")).decode(native["token_ids"])
    assert any(127 < ord(char) != 0xFFFD for char in whole)  # each of these took several tokens


def test_the_clients_stream_helper_puts_a_message_together_that_can_be_sent_back(client):
    with client.chat.completions.stream(
        model="test", messages=HI, seed=1, stop=said(client, seed=1)[6:]
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    assert said(client, seed=1).startswith(message.content)
    for earlier in (message, message.model_dump()):
        assert chat(client, messages=[*HI, earlier, *HI]).usage.prompt_tokens > 42


def test_a_completion_continues_text_or_token_ids_for_16_tokens(rig, client):
    raw = client.completions.with_raw_response.create(model="test", prompt="Hello", temperature=0)
    answer = Completion.model_validate_json(raw.text, strict=True)
    assert answer.choices[0].text == rig.ask(max_tokens=16)["text"]
    ids = [3 + ord(char) - ord("!") for char in "Hello"]
    for prompt in (ids, [ids], ["Hello"]):
        assert complete(client, prompt=prompt, temperature=0).choices == answer.choices
    chunks = [chunk.choices[0] for chunk in complete(client, top_p=0, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == answer.choices[0].text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_several_prompts_and_choices_come_in_order(client):
    answer = complete(client, prompt=["a", "bc"], n=2, seed=7, max_tokens=8)
    alone = [
        complete(client, prompt=p, seed=s, max_tokens=8).choices[0].text for p in ("a", "bc") for s in (7, 8)
    ]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(alone))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 32)
    assert len({choice.message.content for choice in chat(client, n=3).choices}) == 3


def test_langchains_batch_of_20_prompts_is_answered_in_order(client):
    prompts = [f"Number {number}" for number in range(20)]
    answer = complete(client, prompt=prompts, max_tokens=2, echo=True)
    assert [one.text[: len(prompt)] for one, prompt in zip(answer.choices, prompts, strict=True)] == prompts
    assert {one.finish_reason for one in answer.choices} <= {"stop", "length"}


def test_parts_and_the_developer_role_are_the_plain_messages(client):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    plain = said(client, messages=[{"role": "system", "content": "Be\nbrief"}, *HI], seed=2)
    assert said(client, messages=[{"role": "developer", "content": parts}, *HI], seed=2) == plain
    assert said(client, seed=2) != plain


def test_a_conversations_next_turn_reports_its_cached_tokens(client):
    opening = [{"role": "system", "content": "x" * 200}, *HI]
    first = chat(client, messages=opening).usage
    second = chat(client, messages=[*opening, {"role": "assistant", "content": "Yes?"}, *HI]).usage
    assert first.prompt_tokens_details.cached_tokens < 20
    assert first.prompt_tokens <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_the_lower_limit_on_tokens_holds(client):
    limits = [{"max_tokens": None, "max_completion_tokens": 3}, {"max_tokens": 2, "max_completion_tokens": 5}]
    assert [chat(client, **limit).usage.completion_tokens for limit in limits] == [3, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_of_several_tokens_ends_the_answer_and_never_shows(client, stream):
    whole = said(client, max_tokens=60, seed=4)
    stop = whole[20:24]
    answer = chat(client, max_tokens=60, seed=4, stop=[whole[8:10] + "never", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    text = "".join((one.delta if stream else one.message).content or "" for one in choices)
    assert (text, choices[-1].finish_reason) == (whole[: whole.index(stop)], "stop")


def test_the_end_of_a_turn_stops_a_chat_unless_ignored_and_a_completion_that_names_it(rig, client):
    options = {"max_tokens": 400, "temperature": 2}
    seed, ended = next(
        (seed, answer)
        for seed in range(20)
        if (answer := chat(client, seed=seed, extra_body={}, **options)).choices[0].finish_reason == "stop"
    )
    count = ended.usage.completion_tokens
    options.update(seed=seed, max_tokens=count + 1)
    assert chat(client, **options).usage.completion_tokens == count + 1
    assert complete(client, prompt=RENDERED, stop="<|end|>", **options).usage.completion_tokens == count


def test_a_stop_token_never_shows_and_nothing_stops_an_answer_before_min_tokens(client):
    a, b = (3 + ord(char) - ord("!") for char in "ab")
    for extra, text, count in [
        ({"stop_token_ids": [a]}, "", 1),
        ({"stop_token_ids": [a], "min_tokens": 3}, "bbb", 4),
        ({"stop": "a", "min_tokens": 3}, "aaa", 4),
    ]:
        options = {"logit_bias": {a: 100, b: 50}, "extra_body": extra}
        written, answer = complete(client, **options), chat(client, **options)
        assert written.choices[0].text == answer.choices[0].message.content == text
        for one in (written, answer):
            assert (one.choices[0].finish_reason, one.usage.completion_tokens) == ("stop", count)


def test_a_prefix_is_shared_only_under_the_same_salt(client):
    usages = [
        complete(client, prompt="~salted" * 9, max_tokens=1, extra_body={"cache_salt": salt}).usage
        for salt in ("one", "two", "one")
    ]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 62]


def test_the_metrics_count_the_prompt_of_several_choices_once_as_usage_does(rig, client):
    before = figures(rig)
    usage = complete(client, n=3, max_tokens=1).usage
    name = ("flodl_prompt_tokens_total",)
    assert figures(rig)[name] - before[name] == usage.prompt_tokens == 5


def test_neutral_and_harmless_parameters_change_nothing(client):
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "logprobs": False, "n": 1}
    neutral |= {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "stop": "",
        "audio": None,
    }
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "parallel_tool_calls": True}
    assert said(client, seed=9, **neutral, **harmless, extra_body={"top_k": -1, "ignore_eos": True}) == said(
        client, seed=9
    )


def test_an_unknown_field_is_ignored_and_logged_once(rig, client):
    odd = {"temprature": 0, "ignore_eos": True}
    assert (
        said(client, seed=9, extra_body=odd) == said(client, seed=9, extra_body=odd) == said(client, seed=9)
    )
    assert rig.controller.log.count("temprature") == 1


def test_a_chats_logprobs_spell_its_content_and_a_stream_has_the_same(client):
    options = {"seed": 3, "max_tokens": 40, "logprobs": True, "top_logprobs": 3, "logit_bias": NO_SPECIAL}
    choice = chat(client, **options).choices[0]
    entries = choice.logprobs.content
    assert (
        bytes(byte for one in entries for byte in one.bytes).decode(errors="replace")
        == choice.message.content
    )
    assert any(one.token.startswith("bytes:\\x") for one in entries)
    for one in entries:
        best, second, third = (top.logprob for top in one.top_logprobs)
        assert 0 > best >= second >= third and best >= one.logprob
    chunks = [chunk.choices[0].logprobs for chunk in chat(client, **options, stream=True)]
    streamed = [one for chunk in chunks if chunk for one in chunk.content]
    assert [one.bytes for one in streamed] == [one.bytes for one in entries]
    assert [one.logprob for one in streamed] == pytest.approx([one.logprob for one in entries], abs=1e-4)


def test_echo_scores_a_prompt_as_its_tokens_were_scored_when_they_were_written(client):
    letters = {str(3 + ord(char) - ord("!")): 100 for char in "abcdef"}
    written = complete(client, max_tokens=4, logprobs=2, logit_bias=letters, seed=1).choices[0]
    assert (written.logprobs.tokens, written.logprobs.text_offset) == (list(written.text), [0, 1, 2, 3])

    answer = complete(client, prompt="Hello" + written.text, max_tokens=0, logprobs=0, echo=True)

    echoed, scores = answer.choices[0], answer.choices[0].logprobs
    assert (echoed.text, echoed.finish_reason) == ("Hello" + written.text, "length")
    assert (scores.tokens, scores.text_offset) == (list(echoed.text), list(range(9)))
    assert (scores.token_logprobs[0], scores.top_logprobs[0], answer.usage.completion_tokens) == (
        None,
        None,
        0,
    )
    assert scores.token_logprobs[5:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-4)
    assert scores.top_logprobs[1] == {"e": scores.token_logprobs[1]}
    both = complete(client, prompt=[[1, 67]], max_tokens=1, logprobs=1, echo=True, logit_bias=letters, n=2)
    for choice in both.choices:
        assert (choice.text[:-1], choice.logprobs.text_offset) == ("<|start|>a", [0, 9, 10])


@pytest.mark.parametrize(
    "setting", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 3}, {"min_p": 1}]
)
def test_each_sampling_setting_reaches_the_model(client, setting):
    options = {"seed": 1, "max_tokens": 100}
    assert said(client, **options, extra_body={"ignore_eos": True, **setting}) != said(client, **options)


def test_tokenize_gives_the_ids_of_a_prompt_also_of_one_that_is_too_long(rig):
    def post(path, **body):
        return json.loads(fetch(rig, "POST", path, body)[2])

    found = post("/tokenize", messages=HI, return_token_strs=True)
    assert (found["count"], found["max_model_len"], found["token_strs"][:2]) == (21, 8192, ["<|start|>", "u"])
    assert post("/tokenize", prompt=RENDERED)["tokens"] == found["tokens"]
    assert post("/detokenize", tokens=found["tokens"]) == {"prompt": RENDERED}
    assert [post("/tokenize", prompt="a" * size)["count"] for size in (0, 9000)] == [0, 9000]
    assert fetch(rig, "POST", "/tokenize", {"prompt": "a"}, {})[0] == 401


def test_a_client_that_stops_reading_holds_no_place_and_keeps_nobody_waiting(rig, client):
    body = {"prompt": "ab" * 800, "max_tokens": 1, "n": 12, "echo": True, "logprobs": 20, "stream": True}
    with contextlib.closing(send(rig, "POST", TEXT, body)) as connection:
        response = connection.getresponse()
        assert chat(client).usage.completion_tokens == 12
        idle(rig)
        unread = response.read()
    assert unread.endswith(b"data: [DONE]\n\n") and len(unread) > 8 << 20  # more than the sockets hold


def tool(name, **schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def user(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


@pytest.mark.parametrize(
    ("path", "ask", "code", "param"),
    [
        (CHAT, {"frequency_penalty": 2.5}, "bad_request", "frequency_penalty"),
        (CHAT, {"logit_bias": {"five": 1}}, "bad_request", "logit_bias"),
        (CHAT, {"logit_bias": {"259": 1}}, "bad_request", None),
        (CHAT, {"stop_token_ids": [259]}, "bad_request", None),
        (CHAT, {"min_tokens": 3, "max_tokens": 2}, "bad_request", None),
        (CHAT, {"cache_salt": "a" * 1025}, "bad_request", "cache_salt"),
        (CHAT, {"top_logprobs": 2}, "bad_request", "top_logprobs"),
        (CHAT, {"tools": [{"type": "function"}]}, "bad_request", "tools[0].function"),
        (CHAT, {"tools": [{"type": "custom"}]}, "bad_request", "tools[0].type"),
        (CHAT, {"tools": [tool("a b")]}, "bad_request", "tools[0].function.name"),
        (CHAT, {"tools": [tool("a", type="array")]}, "bad_request", "tools[0].function.parameters"),
        (CHAT, {"tools": [tool("a")] * 2}, "bad_request", "tools"),
        (CHAT, {"tools": [tool(f"a{n}") for n in range(1025)]}, "bad_request", "tools"),
        (CHAT, {"tools": [tool(f"a{n}") for n in range(1000)]}, "context_length_exceeded", None),
        (CHAT, {"tool_choice": "required"}, "bad_request", "tool_choice"),
        (CHAT, {"tools": [tool("a")], "tool_choice": tool("b")}, "bad_request", "tool_choice"),
        (
            CHAT,
            {"tools": [tool("a", propertyNames={"minLength": 2})], "tool_choice": tool("a")},
            "unsupported_schema",
            None,
        ),
        (CHAT, {"response_format": {"type": "json_schema"}}, "bad_request", "response_format.json_schema"),
        (CHAT, {"functions": [{"name": "a"}]}, "unsupported_parameter", "functions"),
        (CHAT, {"guided_regex": "a"}, "unsupported_parameter", "guided_regex"),
        (CHAT, {"reasoning_effort": "low"}, "unsupported_parameter", "reasoning_effort"),
        (
            CHAT,
            {"chat_template_kwargs": {"chat_template": "a"}},
            "unsupported_parameter",
            "chat_template_kwargs.chat_template",
        ),
        (
            CHAT,
            {"continue_final_message": True, "add_generation_prompt": True},
            "bad_request",
            "continue_final_message",
        ),
        (CHAT, user("a", tool_calls=[{}]), "bad_request", "messages[0].tool_calls[0].id"),
        (
            CHAT,
            user([{"type": "image_url", "image_url": {}}]),
            "unsupported_parameter",
            "messages[0].content[0].image_url",
        ),
        (CHAT, user("a", role="tool"), "bad_request", "messages[0].tool_call_id"),
        (CHAT, user("a", role="function"), "bad_request", "messages[0].role"),
        (CHAT, user(None), "bad_request", "messages[0].content"),
        (CHAT, {"messages": []}, "bad_request", "messages"),
        (CHAT, {"messages": HI * 10_001}, "bad_request", "messages"),
        (CHAT, {"temperature": 2.5}, "bad_request", "temperature"),
        (CHAT, {"max_tokens": 0}, "bad_request", "max_tokens"),
        (CHAT, {"stop": ["a"] * 17}, "bad_request", "stop"),
        (CHAT, user("a" * 8192), "context_length_exceeded", None),
        (CHAT, user("\ud800"), "bad_request", None),
        (TEXT, {"logprobs": 21}, "bad_request", "logprobs"),
        (TEXT, {"prompt": "a" * 3000, "n": 16, "echo": True, "logprobs": 20}, "bad_request", "logprobs"),
        (TEXT, {"suffix": "a"}, "unsupported_parameter", "suffix"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "unsupported_parameter", "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "bad_request", "tools[0].type"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "bad_request", "input[0].type"),
        (
            RESPONSES,
            {"input": [{"type": "function_call_output", "output": ""}]},
            "bad_request",
            "input[0].call_id",
        ),
        ("/tokenize", {"messages": HI}, "bad_request", "body"),
        ("/tokenize", {"prompt": "a" * 70_000}, "bad_request", "body"),
        ("/detokenize", {"tokens": [-1]}, "bad_request", None),
        (TEXT, {"prompt": ["a", 1]}, "bad_request", "prompt"),
        (TEXT, {"prompt": ["a"] * 33, "n": 2}, "bad_request", "prompt"),
        (TEXT, {"prompt": ["a" * 8000] * 17}, "bad_request", None),
        (CHAT, {**user("a" * 8000), "n": 17}, "bad_request", None),
        (TEXT, {"prompt": [5] * 8192}, "context_length_exceeded", None),
        *((TEXT, {"prompt": ids}, "bad_request", None) for ids in ([], [-1], [259], [10**30])),
    ],
)
def test_a_wrong_request_gets_400_with_the_parameters_name(rig, path, ask, code, param):
    base = {CHAT: {"messages": HI}, RESPONSES: {"input": "a"}}.get(path, {"prompt": "a"})
    status, _, text = fetch(rig, "POST", path, {**base, "stream": True, **ask})
    error = json.loads(text)["error"]
    assert (status, error["type"], error["code"], error["param"]) == (
        400,
        "invalid_request_error",
        code,
        param,
    )
    assert (param or "") in error["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b"[" * 100_000, b'{"seed": NaN}', b"\xff"], ids=range(5))
def test_a_body_that_is_no_json_object_gets_400(rig, body):
    status, _, text = fetch(rig, "POST", CHAT, body)
    assert (status, json.loads(text)["error"]["code"]) == (400, "bad_request")


def test_a_response_can_repeat_any_number_of_its_request(rig):
    tool = '{"type": "function", "name": "a", "parameters": {"maximum": 1e999}}'
    body = f'{{"input": "a", "max_output_tokens": 1, "tools": [{tool}]}}'
    assert json.loads(fetch(rig, "POST", RESPONSES, body)[2])["tools"][0]["name"] == "a"


def test_the_client_raises_its_own_errors(client):
    cases = [
        (lambda: chat(client, model="gpt-4o"), 404, "model_not_found"),
        (lambda: client.models.retrieve("org/other"), 404, "model_not_found"),
        (lambda: client.embeddings.create(model="test", input="a"), 400, "wrong_task"),
        (lambda: client.moderations.create(input="a"), 404, "unknown_url"),
        (lambda: chat(client.copy(base_url=str(client.base_url)[:-3])), 404, "unknown_url"),
        (lambda: client.models.delete("test"), 405, "wrong_method"),
        (lambda: chat(client, **user("a" * MAX_BODY)), 413, "body_too_large"),
        (lambda: chat(client.copy(api_key=client_key(TOKEN))), 401, "invalid_api_key"),
        (lambda: client.copy(api_key="none").models.list(), 401, "invalid_api_key"),
    ]
    for call, status, code in cases:
        with pytest.raises(openai.APIStatusError) as caught:
            call()
        assert (caught.value.status_code, caught.value.code) == (status, code)


def test_the_one_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("test").id] == ["test"]


def test_the_api_key_opens_no_control_route_and_is_not_logged(rig):
    assert [fetch(rig, "POST", path)[0] for path in ("/drain", "/generate")] == [401, 401]
    assert KEY not in rig.controller.log


def test_a_page_of_another_origin_may_call_v1_with_the_key_and_read_nothing_else(rig):
    page = {"Origin": "https://example.org"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    status, headers, _ = fetch(rig, "OPTIONS", CHAT, headers={**page, **asking})
    assert (status, headers["access-control-allow-headers"]) == (200, "authorization")
    assert fetch(rig, "POST", CHAT, {"messages": HI}, page)[0] == 401
    status, headers, _ = fetch(rig, "GET", "/v1/models", headers={**page, "Authorization": f"Bearer {KEY}"})
    assert (status, headers["access-control-allow-origin"]) == (200, "*")
    assert "access-control-allow-origin" not in fetch(rig, "GET", "/state.json", headers=page)[1]


def test_a_full_queue_gets_429_and_clients_that_leave_free_their_places_streaming_or_not(rig, client):
    left = ("flodl_requests_total", "left", TEXT)
    before, places = figures(rig), 2 + MAX_WAITING
    with rig.stages[0].frozen(), contextlib.ExitStack() as held:  # so that no answer ends meanwhile
        for number in range(places):
            connection = send(rig, "POST", TEXT, {**ENDLESS, "stream": bool(number % 2)})
            held.callback(connection.close)
            held.callback(connection.sock.shutdown, socket.SHUT_RDWR)
        rig.state(lambda state: state["requests"]["running"] + state["requests"]["waiting"] == places)
        with pytest.raises(openai.RateLimitError) as caught:
            chat(client)
        assert caught.value.response.headers["retry-after"] == "1"
        assert fetch(rig, "GET", "/health")[0] == 200
    idle(rig)
    after = figures(rig)
    assert after[left] - before.get(left, 0) == places
    assert after["flodl_generated_tokens_total",] - before["flodl_generated_tokens_total",] < 8000


def test_the_metrics_count_requests_tokens_and_times(rig, client):
    before = figures(rig)
    complete(client, max_tokens=5)
    list(chat(client, max_tokens=3, temperature=0, stream=True))
    with pytest.raises(openai.BadRequestError):
        complete(client, suffix="a")

    grown = {name: value - before.get(name, 0) for name, value in figures(rig).items()}
    assert {
        name[1:]: value for name, value in grown.items() if name[0] == "flodl_requests_total" and value
    } == {
        ("answered", TEXT): 1,
        ("answered", CHAT): 1,
        ("unsupported-parameter", TEXT): 1,
    }
    assert (grown["flodl_prompt_tokens_total",], grown["flodl_generated_tokens_total",]) == (26, 8)
    assert grown["flodl_time_to_first_token_seconds_count",] == 2
    assert grown["flodl_inter_token_seconds_count",] == 6


def test_a_lost_node_breaks_a_stream_with_an_error_that_names_it_and_health_turns_503(rig, client):
    assert fetch(rig, "GET", "/health")[0] == 200
    stream = complete(client, **ENDLESS, stream=True)
    next(stream)

    rig.client.drain()
    assert fetch(rig, "GET", "/health")[0] == 503
    rig.client.order("/release")
    rig.stages[0].kill()

    with pytest.raises(openai.APIError, match=rig.addrs[0]) as caught:
        list(stream)
    assert (caught.value.type, caught.value.code) == ("server_error", "node_lost")
    status, _, text = fetch(rig, "GET", "/health")
    assert (status, "not-serving" in text) == (503, True)
    with pytest.raises(openai.InternalServerError):
        chat(client)
