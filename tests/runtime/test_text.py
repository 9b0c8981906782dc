import json
import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from flodl_modules.module_utils.findings import Refusal
from flodl_runtime.controller.stops import StopStrings
from flodl_runtime.controller.text import Codec, Decoder

from .rig import code_of

MESSAGES = [{"role": "system", "content": " <b>é</b> "}, {"role": "user", "content": "{{ 7 * 7 }} 日本"}]
RICH_TEMPLATE = """{{ bos_token }}{{ strftime_now("%Y") | length }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if tools is not none %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {{- message['content'].strip() + eos_token }}
{% endfor %}
{% if add_generation_prompt and enable_thinking is undefined %}{{ seen.count }}{% endif %}
"""


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))


def set_template(folder, template, **more):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "chat_template": template, **more}))


@pytest.mark.parametrize("where", ["settings", "list", "file"])
def test_a_chat_template_renders_as_in_transformers(folder, where):
    if where == "file":
        (folder / "chat_template.jinja").write_text(RICH_TEMPLATE)
    elif where == "list":
        set_template(
            folder, [{"name": "rag", "template": "x"}, {"name": "default", "template": RICH_TEMPLATE}]
        )
    else:
        set_template(folder, RICH_TEMPLATE, bos_token={"__type": "AddedToken", "content": "<|start|>"})
    judge = transformers.AutoTokenizer.from_pretrained(folder)
    expected = judge.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert Codec(folder, 1024).encode_chat(MESSAGES) == expected


@pytest.mark.parametrize(
    ("template", "code"),
    [
        (None, "no-chat-template"),
        ("{% if %}", "no-chat-template"),
        ("{{ raise_exception('roles must alternate') }}", "chat-template-failed"),
        ("{{ messages.__class__.__name__ }}", "chat-template-failed"),
        ("{{ messages.pop() }}", "chat-template-failed"),
    ],
)
def test_without_a_usable_template_the_refusal_points_to_raw(folder, template, code):
    set_template(folder, template)
    codec = Codec(folder, 1024)
    with pytest.raises(Refusal, match="--raw") as caught:
        codec.encode_chat(MESSAGES)
    assert code_of(caught) == code
    assert len(codec.encode("raw")) == 3


def test_an_answer_ends_on_the_generation_configs_tokens_and_a_chat_on_the_tokenizers_too(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    codec = Codec(folder, 1024)
    assert codec.stop_tokens(chat=False) == {7, 8}
    assert codec.stop_tokens(chat=True) == {2, 7, 8}


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "config.json"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(Refusal, match=name):
        Codec(folder, 1024)


def spaces_and_bytes():
    """Llama 2's kind: a mark for the space, dropped at the start, and bytes for what has no token."""
    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.BPE({name: n for n, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["a", "a 🙂", "é "]), st.text("a \né日🙂", max_size=12))
def test_streamed_text_is_whole_characters_that_add_up(tiny, prompt, answer):
    for tokenizer in (Tokenizer.from_file(str(tiny / "tokenizer.json")), spaces_and_bytes()):
        decoder = Decoder(tokenizer, tokenizer.encode(prompt).ids)
        assert "".join(decoder.push(token) for token in tokenizer.encode(answer).ids) == answer


@given(st.lists(st.text("abé", max_size=4)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_whole_stop_string_however_it_is_cut(pieces, stops):
    whole = "".join(pieces)
    starts = (whole[:end] for end in range(len(whole) + 1))
    cuts = (
        text[: -len(stop)] for text in starts for stop in sorted(stops, key=len)[::-1] if text.endswith(stop)
    )
    expected = next(cuts, None)

    watch, shown = StopStrings(stops), ""
    for number, piece in enumerate(pieces, 1):
        shown += watch.push(piece, last=number == len(pieces))
        if watch.found:
            break
        assert len("".join(pieces[:number])) - len(shown) < max(map(len, stops), default=1)

    assert (shown, watch.found) == (whole if expected is None else expected, expected is not None)
