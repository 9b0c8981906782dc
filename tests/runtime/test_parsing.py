"""What a request that cannot be answered may cost, counted in work and not in time."""

import asyncio
import json
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_runtime.serving import parsing
from flodl_runtime.serving.native import Generation
from flodl_runtime.serving.openai.answers import Reply
from flodl_runtime.serving.openai.requests import ChatRequest, TextRequest, parse
from flodl_runtime.serving.parsing import CHOICES_AT_ONCE, MAX_MESSAGES, MAX_PARTS, BodyParser, check_items
from flodl_runtime.serving.router import ServedModel
from flodl_runtime.serving.text.codec import TextCodec

from .rig import code_of
from .test_real_model import MODEL

CONTEXT = 4096
EMPTY = {"type": "text", "text": ""}
PROSE = "The quick brown fox jumps over the lazy dog. " * 7100  # 320 kB


def chat(*contents, **more):
    return {"messages": [{"role": "user", "content": content, **more} for content in contents]}


@pytest.fixture(scope="module")
def codec():
    codec = TextCodec(Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json"])), CONTEXT)
    codec.encode_chat(chat("Hi")["messages"])  # compiles the template
    return codec


def answer(codec, kind, body):
    check_items(body, CONTEXT)
    if kind is Generation:
        return Generation(body, lambda *_: ServedModel("test", codec))
    return Reply(parse(kind, body), codec, "test")


class Work:
    """Counts the Python functions called, and the characters that they hand to the tokenizer."""

    calls = characters = 0

    def __call__(self, frame, event, _):
        self.calls += event == "call"
        if event == "call" and frame.f_code.co_name == "_encode_plus":
            self.characters += len(frame.f_locals["text"])


COSTLY = {
    "prose": (TextRequest, lambda: {"prompt": PROSE}, "prompt-too-long"),
    "prose-in-a-chat": (ChatRequest, lambda: chat(PROSE), "prompt-too-long"),
    "prose-for-generate": (Generation, lambda: {"prompt": PROSE}, "prompt-too-long"),
    "one-word": (TextRequest, lambda: {"prompt": "xq" * 160_000}, "prompt-too-long"),
    "parts": (ChatRequest, lambda: chat([EMPTY] * 135_000), "bad-request"),
    "parts-in-many-messages": (ChatRequest, lambda: chat(*[[EMPTY] * 100] * 200), "bad-request"),
    "messages": (ChatRequest, lambda: chat(*[""] * 20_000), "bad-request"),
    "wrong-messages": (Generation, lambda: {"messages": [{}] * MAX_MESSAGES}, "bad-request"),
    "stops": (TextRequest, lambda: {"prompt": "a", "stop": ["a"] * 100_000}, "bad-request"),
    "prompts": (TextRequest, lambda: {"prompt": [[]] * 100_000}, "bad-request"),
    "ids": (TextRequest, lambda: {"prompt": [5] * 100_000}, "prompt-too-long"),
    "more-ids": (TextRequest, lambda: {"prompt": [5] * 1_300_000}, "prompt-too-long"),
    "nesting": (ChatRequest, lambda: {**chat("a"), "metadata": [[[[[[[[]]]]]]]] * 100_000}, "bad-request"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_a_refusal_takes_no_more_work_than_a_prompt_that_fills_the_context(codec, case):
    kind, make, code = COSTLY[case]
    body, work = json.dumps(make()).encode(), Work()

    sys.setprofile(work)
    try:
        with pytest.raises(Refusal) as caught:
            answer(codec, kind, body)
    finally:
        sys.setprofile(None)

    assert code_of(caught) == code
    assert work.calls < 2000
    assert work.characters < 8 * CONTEXT


def test_the_most_that_a_request_may_hold_passes_the_count(codec):
    most = chat(*[[EMPTY]] * MAX_MESSAGES, name="a")
    check_items(json.dumps(most).encode(), 16)
    assert len(parse(ChatRequest, json.dumps(most).encode()).messages) == MAX_PARTS
    answer(codec, TextRequest, json.dumps({"prompt": [[5] * (CONTEXT - 1)] * CHOICES_AT_ONCE}).encode())


@given(st.lists(st.text('"\\[{,a', max_size=6), min_size=1, max_size=9))
def test_what_is_inside_a_string_is_not_counted(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "MAX_ITEMS", len(texts) + 1)
        check_items(json.dumps(texts).encode(), 0)
        with pytest.raises(Refusal):
            check_items(json.dumps([*texts, {}]).encode(), 0)


def test_large_bodies_take_turns_and_a_small_one_passes_them_all():
    begun, go_on = [], threading.Event()

    def refuse_slowly(body):
        begun.append(body[0])
        go_on.wait(60)
        raise refuse("bad-request", "No.", "None.")

    async def scenario():
        parser = BodyParser(lambda: CONTEXT)
        bodies = [bytes([number]) * 320_000 for number in range(24)]
        large = asyncio.gather(*(parser.parse(refuse_slowly, one) for one in bodies), return_exceptions=True)
        while not begun:
            await asyncio.sleep(0.01)
        assert await parser.parse(json.loads, b"[1]") == [1]
        assert begun == [0]
        go_on.set()
        assert all(isinstance(one, Refusal) for one in await large)
        assert begun == list(range(24))

    asyncio.run(scenario())
