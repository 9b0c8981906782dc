"""OpenAI's client and an agent framework against real processes."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from flodl_deploy.cli.commands import ask

from .chat_formats import QWEN3, write_chat_files
from .rig import API_KEY, Rig
from .test_real_model import MODEL
from .tiny import DEFAULTS, make_tiny_model

pytestmark = pytest.mark.slow
APPLICATIONS = Path(__file__).with_name("applications.py")
PROGRAMS = ["parse", "tool_loop", "responses_stream", "agent_loop"]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HI = [{"role": "user", "content": "Hi"}]
DIGITS = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 100, "maxItems": 100}
DIAL = {
    "name": "dial",
    "parameters": {"properties": {"digits": DIGITS}, "required": ["digits"], "additionalProperties": False},
}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@contextlib.contextmanager
def served(folder, model, cuts, stage=None, **settings):
    with Rig(folder, model, cuts, **settings) as rig:
        rig.start(**stage or {}).settled()
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{rig.port}/v1", api_key=API_KEY, max_retries=0
        ) as client:
            yield rig, client
        assert "Traceback" not in rig.controller.log


def downloaded(name):
    return huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])


def test_programs_for_openai_run_unchanged_and_a_message_can_be_continued(tmp_path):
    with served(tmp_path, downloaded(MODEL), [0, 30]) as (rig, client):
        env = {**os.environ, "OPENAI_BASE_URL": str(client.base_url), "OPENAI_API_KEY": API_KEY}
        done = subprocess.run(
            [sys.executable, APPLICATIONS], env=env, capture_output=True, text=True, timeout=500
        )
        assert done.stdout.split() == PROGRAMS, done.stderr
        assert "Ignoring" not in rig.controller.log

        messages = [
            {"role": "user", "content": "Count to ten."},
            {"role": "assistant", "content": "one, two, three,"},
        ]
        more = client.chat.completions.create(
            model="test",
            messages=messages,
            max_tokens=1,
            temperature=0,
            extra_body={"continue_final_message": True},
        )
        assert more.choices[0].message.content == " four"


@pytest.mark.long
def test_a_trained_model_chooses_to_call_a_tool_and_uses_its_result(tmp_path):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    with served(tmp_path, downloaded(GRANITE), [0, 24], {"precision": "bf16"}) as (_, client):
        for strict in (False, True):
            tools = [{"type": "function", "function": {**function, "strict": strict}}]
            usual = {"model": "test", "tools": tools, "temperature": 0, "max_tokens": 60}
            messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
            message = client.chat.completions.create(messages=messages, **usual).choices[0].message
            assert message.tool_calls, message
            [call] = message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == (
                "get_weather",
                {"city": "Oslo"},
            )

            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
            assert (
                "17" in client.chat.completions.create(messages=messages, **usual).choices[0].message.content
            )


def test_reasoning_and_calls_are_the_same_in_every_shape_and_across_a_failover(tmp_path, capsys):
    size = DEFAULTS["vocab_size"] + len(QWEN3.tokens.split())
    model = make_tiny_model(tmp_path / "model", vocab_size=size, max_position_embeddings=8192)
    write_chat_files(model, QWEN3)
    with served(tmp_path, model, [0, 6], standbys=[0], context=8192, seed=3, speculation=False) as (
        rig,
        client,
    ):
        free = {"messages": HI, "max_tokens": 2000, "temperature": 2.0}
        seed, said = next(
            (seed, said)
            for seed in range(50)
            if (
                said := client.chat.completions.create(model="test", seed=seed, **free).choices[0].message
            ).content
        )
        assert ask._answer(rig.client, False, seed=seed, **free) == said.content
        printed = capsys.readouterr()
        assert (printed.out, printed.err) == (said.content + "\n", said.reasoning + "\n\n")

        usual = {"model": "test", "tool_choice": "required", "parallel_tool_calls": False}
        chat = {**usual, "messages": HI, "tools": [{"type": "function", "function": DIAL}]}
        response = {**usual, "input": HI, "tools": [{"type": "function", **DIAL}]}
        thinking, direct = (
            client.chat.completions.create(**chat, reasoning_effort=one) for one in ("low", "none")
        )
        message = thinking.choices[0].message
        thought, arguments = message.reasoning_content, message.tool_calls[0].function.arguments
        jsonschema.validate(json.loads(arguments), DIAL["parameters"])
        assert (
            0 < thinking.usage.completion_tokens_details.reasoning_tokens < thinking.usage.completion_tokens
        )
        raw = client.responses.with_raw_response.create(**response)
        reasoning, call = Response.model_validate_json(raw.text, strict=True).output
        assert (reasoning.content[0].text, call.arguments) == (thought, arguments)
        cut = client.responses.create(**response, max_output_tokens=3)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")

        chunks = client.chat.completions.create(**chat, reasoning_effort="none", stream=True)
        with client.responses.with_streaming_response.create(**response, stream=True) as stream:
            lines = stream.iter_lines()
            begun = read_until(lines, lambda line: "reasoning_text.delta" in line)
            read_until(chunks, lambda chunk: chunk.choices[0].delta.tool_calls)
            rig.stages[0].kill()
            events = checked_events([*begun, *lines])

        rest = [call.function.arguments for one in chunks for call in one.choices[0].delta.tool_calls or ()]
        assert "".join(rest) == direct.choices[0].message.tool_calls[0].function.arguments
        for kind, whole in (("reasoning_text", thought), ("function_call_arguments", arguments)):
            assert "".join(one.delta for one in events if one.type == f"response.{kind}.delta") == whole
        assert (events[-1].type, events[-1].response.output[1].arguments) == ("response.completed", arguments)
        rig.state(lambda state: state["serving"] and state["failovers"] == 1)

        with (
            rig.stages[1].frozen(),
            client.responses.with_streaming_response.create(**response, stream=True) as stream,
        ):
            rig.stages[1].kill()
            last = checked_events(stream.iter_lines())[-1]
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def read_until(stream, wanted):
    seen = [next(stream)]
    while not wanted(seen[-1]):
        seen.append(next(stream))
    return seen


def checked_events(lines):
    """Each fits OpenAI's type, is numbered in turn, and follows a line that names it."""
    names, data = [], []
    for field, _, value in (line.partition(": ") for line in lines):
        {"event": names, "data": data}.get(field, []).append(value)
    events = [EVENT.validate_json(one, strict=True) for one in data]
    assert [(one.sequence_number, one.type) for one in events] == list(enumerate(names))
    return events
