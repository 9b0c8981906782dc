"""Each family's calls and reasoning, from request to answer, with a script in the model's place."""

import asyncio
import functools
import json
import random
from unittest import mock

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.serving.chat.parsers import Harmony, JsonCalls, Thinking
from flodl_runtime.serving.chat.syntax import CALL_SYNTAXES, REASONINGS
from flodl_runtime.serving.openai import objects
from flodl_runtime.serving.openai.answers import Reply
from flodl_runtime.serving.openai.requests import ChatRequest, parse
from flodl_runtime.serving.text.codec import TextCodec

from .chat_formats import FAMILIES, JSON, QWEN3, THINKS, Family, write_chat_files
from .tiny import CHAT_TEMPLATE

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
NUMBER = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}},
    "required": ["n"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "number", "schema": NUMBER}}
OSLO = ("weather", json.loads(JSON))
HERMES = FAMILIES["hermes"].written
ALL = {**FAMILIES, "qwen3": QWEN3}
GEMMA2 = (
    "{% for message in messages %}"
    "{{ raise_exception('Roles must alternate') if message.role != ['user', 'assistant'][loop.index0 % 2] }}"
    "{% endfor %}" + CHAT_TEMPLATE
)
ONE_SYSTEM = (  # drops the others without a word, as gpt-oss's does
    "{% set messages = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    + CHAT_TEMPLATE
)
OWN_RESPONSES = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "content": {"close": "<|end|>"},
        "tool_calls": {
            "open_pattern": r"<do (?P<name>\w+)>",
            "close": "</do>",
            "content": "kv-lines",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
OTHERS = {
    "plain": (Family("", ""), {"chat_template": CHAT_TEMPLATE}),
    "gemma2": (Family("", ""), {"chat_template": GEMMA2}),
    "one-system": (Family("", ""), {"chat_template": ONE_SYSTEM}),
    "always-thinks": (Family("", "", "<think> </think>", prompt="\n<think>\n"), {}),
    "may-think": (FAMILIES["hermes"]._replace(tokens="<think> </think>"), {}),
    "unknown": (Family("", "<do {{ call.name }}>{{ call.arguments | tojson }}</do>"), {}),
    "own": (
        Family("", "<do {{ call.name }}>{{ call.arguments | tojson }}</do>", "<muse> </muse>"),
        {"response_template": OWN_RESPONSES},
    ),
}


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    @functools.cache
    def codec(name):
        family, more = OTHERS.get(name) or (ALL[name], {})
        return TextCodec(write_chat_files(tmp_path_factory.mktemp("chat"), family, **more), 4096)

    return codec


def reply(codec, **body):
    return Reply(parse(ChatRequest, json.dumps({"messages": HI, **body}).encode()), codec, "test")


def prompt(codec, **body):
    return codec.spell(reply(codec, **body).prompt)


def run(codec, tokens_for, body):
    """The choice that a request gets, if `tokens_for` its grammar's matcher is what the model writes."""
    answer = reply(codec, **body)

    async def generate(job):
        for token in tokens_for(job.grammar and job.grammar.matcher()):
            yield token

    async def whole():
        if answer.grammar:
            await answer.grammar.compile()
        [event] = [event async for event in answer.events(mock.Mock(generate=generate), mock.Mock())]
        return ChatCompletion.model_validate_json(json.dumps(event), strict=True).choices[0]

    return asyncio.run(whole())


class Forbidden(Exception):
    """The grammar does not allow what the script says."""


def says(codec, text, **body):
    def tokens_for(matcher):
        for token in [*codec.tokenizer.encode(text), codec.tokenizer.eos_token_id]:
            if matcher and not matcher.compute_logit_bias()[token]:
                raise Forbidden
            assert not matcher or matcher.consume_token(token)
            yield token

    return run(codec, tokens_for, body)


def babbles(codec, seed, **body):
    """Any tokens that the grammar allows, with a liking for those that begin and end things."""
    rng, liked = random.Random(seed), {*codec.added_tokens.values(), *codec.tokenizer.encode('{}"<\\')}

    def tokens_for(matcher):
        while True:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            [token] = rng.choices(allowed, [30 if token in liked else 1 for token in allowed])
            assert matcher.consume_token(token)
            yield token

    return run(codec, tokens_for, body)


def calls(choice):
    return [
        (one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls or ()
    ]


def parts(choice):
    return getattr(choice.message, "reasoning_content", None), choice.message.content, calls(choice)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_own_call_is_found_and_plain_text_stays_text(codecs, name):
    called = says(codecs(name), FAMILIES[name].written, tools=TOOLS)
    assert (parts(called), called.finish_reason) == ((None, None, [OSLO]), "tool_calls")
    text = "No <tool is [needed]: {}."
    answered = says(codecs(name), "<|channel|>final<|message|>" * (name == "harmony") + text, tools=TOOLS)
    assert (parts(answered), answered.finish_reason) == ((None, text, []), "stop")


@pytest.mark.parametrize("name", [*ALL, *OTHERS])
def test_whatever_a_forced_call_says_fits_its_schema(codecs, name):
    schemas = {"weather": WEATHER, "time": {"const": {}}}
    named = {"type": "function", "function": {"name": "weather"}}
    for seed in range(6):
        choice = babbles(
            codecs(name), seed, tools=TOOLS, tool_choice=named if seed % 2 else "required", stop='"'
        )
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        for function, arguments in calls(choice):
            jsonschema.validate(arguments, schemas[function])
        if seed % 2:
            assert [function for function, _ in calls(choice)] == ["weather"]


@pytest.mark.parametrize("name", [*ALL, *OTHERS])
def test_with_a_format_and_strict_tools_an_answer_is_that_json_or_calls(codecs, name):
    seen = set()
    for seed in range(100):
        choice = babbles(codecs(name), seed, tools=STRICT, response_format=FORMAT, parallel_tool_calls=False)
        seen.add(choice.finish_reason)
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(choice.message.content), NUMBER)
        else:
            assert (len(calls(choice)), choice.message.content) == (1, None)
        if len(seen) == 2:
            break
    assert seen == {"stop", "tool_calls"}


@pytest.mark.parametrize(
    "name", ["hermes", "may-think", "llama", "mistral", "harmony", "deepseek-r1", "kimi"]
)
def test_a_strict_tool_leaves_text_free_and_holds_a_call_to_its_schema(codecs, name):
    codec, start = codecs(name), "<|channel|>final<|message|>" * (name == "harmony")
    written = ALL.get(name, QWEN3).written.replace('"type": "function", ', "")
    assert parts(says(codec, start + "Sunny <b>{}</b>", tools=STRICT)) == (None, "Sunny <b>{}</b>", [])
    assert calls(says(codec, written, tools=STRICT)) == [OSLO]
    if name not in ("llama", "harmony"):
        assert parts(says(codec, "I will look.\n" + written, tools=STRICT)) == (None, "I will look.", [OSLO])
    with pytest.raises(Forbidden):
        says(codec, written.replace("2", "0"), tools=STRICT)


def test_one_of_a_thousand_tools_can_be_demanded(tmp_path):
    codec = TextCodec(write_chat_files(tmp_path, FAMILIES["hermes"]), 400_000)
    schemas = {f"tool_{n}": {**NUMBER, "properties": {"n": {"const": n}}} for n in range(1000)}
    tools = [
        {"type": "function", "function": {"name": key, "parameters": one}} for key, one in schemas.items()
    ]
    [(name, arguments)] = calls(
        babbles(codec, 0, tools=tools, tool_choice="required", parallel_tool_calls=False)
    )
    assert name == f"tool_{arguments['n']}"


def test_allowed_tools_are_all_that_can_be_called_and_none_hides_them_all(codecs):
    codec, only_time = codecs("hermes"), {"mode": "auto", "tools": TOOLS[1:]}
    with pytest.raises(Forbidden):
        says(codec, HERMES, tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": only_time})
    assert prompt(codec, tools=TOOLS, tool_choice="none") == prompt(codec) != prompt(codec, tools=TOOLS)
    assert parts(says(codec, HERMES, tools=TOOLS, tool_choice="none")) == (None, HERMES, [])


@pytest.mark.parametrize("name", ["hermes", "mistral", "qwen3-coder", "gemma4"])
def test_calls_may_follow_text_and_each_other_unless_only_one_is_wanted(codecs, name):
    text = "Two places.\n\n" + "\n".join([FAMILIES[name].written] * 2)
    assert parts(says(codecs(name), text, tools=TOOLS)) == (None, "Two places.", [OSLO, OSLO])
    one = says(codecs(name), text, tools=TOOLS, parallel_tool_calls=False)
    assert (calls(one), one.finish_reason) == ([OSLO], "tool_calls")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and </tool_call> around it."),
        ("hermes", "<tool_call>\n{'name': 'weather'}\n</tool_call> Sorry."),
        ("hermes", '<tool_call>{"name": "wea'),
        ("llama", '{"name": "Ada", "parameters": {"age": 3}} is the record.'),
        ("gemma4", "Now: <|tool_call>call:weather{city:::}<tool_call|> Sorry."),
    ],
)
def test_what_only_looks_like_a_call_is_content(codecs, name, text):
    assert parts(says(codecs(name), text, tools=TOOLS)) == (None, text, [])


def test_a_marker_or_a_brace_in_an_argument_is_text(codecs):
    city = '}"\\</tool_call><tool_call>{'
    assert calls(says(codecs("hermes"), HERMES.replace('"Oslo"', json.dumps(city)), tools=TOOLS)) == [
        ("weather", {"city": city, "days": 2})
    ]
    indented = FAMILIES["qwen3-coder"].written.replace("Oslo", "  7\n")
    assert calls(says(codecs("qwen3-coder"), indented, tools=TOOLS))[0][1]["city"] == "  7\n"


def test_a_call_that_is_cut_short_never_passes_for_a_whole_one(codecs):
    cut = says(codecs("hermes"), HERMES, tools=TOOLS, max_tokens=HERMES.index("days"))
    assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == (
        "length",
        '{"city": "Oslo", "',
    )
    cut = says(codecs("qwen3-coder"), FAMILIES["qwen3-coder"].written, tools=TOOLS, max_tokens=62)
    assert (cut.finish_reason, calls(cut), "Oslo" in cut.message.content) == ("length", [], True)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", "So.\nStop\n</think>\n\nYes. Stop now", ("So.\nStop", "Yes. ", [])),
        ("qwen3", "So.\n</think>\n\n" + HERMES, ("So.", None, [OSLO])),
        ("qwen3", "No end", ("No end", "", [])),
        ("may-think", "\n<think>\n\n</think>\n\nYes", (None, "Yes", [])),
        ("may-think", " Yes", (None, " Yes", [])),
        ("own", "<muse> So. </muse>\nOne <do weather>city: Oslo\ndays: 2</do>", ("So.", "One", [OSLO])),
        (
            "harmony",
            "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait."
            "<|end|><|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"
            f"{JSON}<|call|>x",
            ("So.", "Wait.", [OSLO]),
        ),
    ],
)
def test_reasoning_comes_apart_from_the_answer_and_no_stop_string_ends_it(codecs, name, text, expected):
    assert parts(says(codecs(name), text, tools=TOOLS, stop="Stop")) == expected


def test_reasoning_whose_markers_are_no_tokens_may_come_before_json(tmp_path):
    codec = TextCodec(write_chat_files(tmp_path, Family("", "", prompt="\n" + THINKS)), 4096)
    assert parts(says(codec, 'A <b>.</think>\n{"n": 1}', response_format=FORMAT)) == (
        "A <b>.",
        '{"n": 1}',
        [],
    )
    with pytest.raises(Forbidden):
        says(codec, 'A.</think> B.</think>{"n": 1}', response_format=FORMAT)


def test_reasoning_is_switched_by_the_effort_or_by_the_templates_variable(codecs):
    codec, closed = codecs("qwen3"), "assistant\n<think>\n\n</think>\n\n"
    assert prompt(codec, reasoning_effort="high") == prompt(codec)
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert prompt(codec, **off).endswith(closed)
        assert parts(says(codec, '{"n": 1}', response_format=FORMAT, **off)) == (None, '{"n": 1}', [])
    assert prompt(codecs("always-thinks"), reasoning_effort="none").endswith(closed)
    assert prompt(codecs("may-think"), reasoning_effort="none").endswith(closed)
    assert prompt(codecs("plain"), reasoning_effort="none") == prompt(codecs("plain"))
    for name, effort in (("plain", "low"), ("harmony", "none")):
        with pytest.raises(Refusal, match="reasoning_effort is not supported"):
            reply(codecs(name), reasoning_effort=effort)


@pytest.mark.parametrize("name", ["qwen3", "own", "qwen3-coder"])
def test_a_continued_message_goes_on_with_its_space(codecs, name):
    body = {"messages": [*HI, {"role": "assistant", "content": "one,"}], "continue_final_message": True}
    assert prompt(codecs(name), **body).endswith("assistant\none,")
    assert parts(says(codecs(name), " two", **body, tools=TOOLS)) == (None, " two", [])


def history(*arguments):
    made = [
        {"id": f"call_{n}_of_another_server", "function": {"name": "weather", "arguments": text}}
        for n, text in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Rain{n}"} for n, call in enumerate(made)
    ]
    return [*HI, {"role": "assistant", "content": None, "tool_calls": made}, *results, *HI]


@pytest.mark.parametrize("name", [*ALL, *OTHERS])
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_every_template_gets_the_tools_and_all_earlier_calls_and_results(codecs, name, choice):
    text = prompt(codecs(name), messages=history(JSON, '{"city": "Bergen'), tools=TOOLS, tool_choice=choice)
    assert [text.count(word) for word in ("Oslo", "Bergen", "Rain0", "Rain1")] == [1, 1, 1, 1]
    assert text.index("Oslo") < text.index("Rain0") and text.index("Bergen") < text.index("Rain1")
    assert ("Forecasts" in text) == (choice == "auto")


@pytest.mark.parametrize("name", ["plain", "gemma2", "unknown"])
def test_a_model_with_no_syntax_that_we_know_is_taught_one(codecs, name):
    assert HERMES in prompt(codecs(name), messages=history(JSON), tools=TOOLS)
    assert calls(says(codecs(name), HERMES, tools=TOOLS)) == [OSLO]


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        ("plain", ["system\nA", "system\nB", "user\nC", "assistant\nD", "system\nE", "user\nF"]),
        ("one-system", ["system\nA\n\nB", "user\nC", "assistant\nD", "user\nE\n\nF"]),
        ("gemma2", ["user\nA\n\nB\n\nC", "assistant\nD", "user\nE\n\nF"]),
    ],
)
def test_the_model_sees_every_system_message_whatever_its_template_takes(codecs, name, turns):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCDEF", strict=True)]
    wanted = "".join(f"<|start|>{turn}<|end|>\n" for turn in turns) + "<|start|>assistant\n"
    assert prompt(codecs(name), messages=messages) == wanted


PIECES = [
    " ",
    "\n",
    "a",
    "{",
    "}",
    '"',
    "\\",
    "[",
    "]",
    "<",
    "<think>",
    "</think>",
    '{"name": "f", "arguments": ',
]
PIECES += ["<|message|>", "<|end|>", "<|start|>assistant", "analysis", "final", " to=functions.f"]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.data(), st.sampled_from([None, *CALL_SYNTAXES.values()]), st.booleans())
def test_the_parts_of_an_answer_do_not_depend_on_where_it_is_cut(data, syntax, flag):
    own = [*syntax.markers, syntax.end, syntax.write([("f", {"a": "}"})])] * 3 if syntax else []
    pieces = data.draw(st.lists(st.sampled_from(PIECES + own), max_size=12))

    def read(texts):
        if syntax:
            parser = Thinking(REASONINGS[-1], JsonCalls(syntax, ["f"], only_first=flag), inside=False)
        else:
            parser = Harmony(has_tools=True, continues=False)
        deltas = [*(delta for text in texts for delta in parser.push(text)), *parser.finish(cut=False)]
        return [(kind, char) for kind, text in deltas for char in text]

    assert read(pieces) == read(["".join(pieces)]) == read("".join(pieces))


def test_the_models_generation_config_gives_the_defaults(tmp_path, caplog):
    def job(defaults, **body):
        (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
        found = reply(TextCodec(write_chat_files(tmp_path, QWEN3), 4096), **body)._completions[0].job
        return (
            found.temperature,
            found.top_p,
            found.top_k,
            found.min_p,
            found.repetition_penalty,
            found.max_tokens,
        )

    own = {
        "temperature": 0.6,
        "top_p": 0.9,
        "top_k": 20,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "max_new_tokens": 7,
    }
    assert job(own) == (0.6, 0.9, 20, 0.1, 1.1, 7)
    assert job(own, temperature=1, top_k=-1, top_p=None, max_tokens=9) == (1, 0.9, 0, 0.1, 1.1, 9)
    assert job({**own, "do_sample": False, "top_p": "high", "top_k": None}) == (0, 1, 0, 0.1, 1.1, 7)
    assert "wrong value for 'top_p'" in caplog.text


def test_unknown_fields_are_logged_once_each_and_only_so_many(codecs, caplog, monkeypatch):
    monkeypatch.setattr(objects, "_logged", set())
    for number in range(2 * objects.MAX_LOGGED):
        reply(codecs("plain"), **{"colour\n": "secret", f"field{number}": 1})
    assert (caplog.text.count("'colour?'"), len(caplog.records)) == (1, objects.MAX_LOGGED)
    assert "secret" not in caplog.text
