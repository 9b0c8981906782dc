import json
import random
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.serving.text.codec import TextCodec
from flodl_runtime.serving.text.decoder import StopStrings, TextDecoder

from .rig import code_of
from .test_real_model import MODEL
from .tiny import CHAT_TEMPLATE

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


@pytest.fixture(scope="module")
def smol():
    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json"])


@pytest.fixture(scope="module")
def smol_codec(smol):
    return TextCodec(Path(smol), 256), transformers.AutoTokenizer.from_pretrained(smol)


def assert_as_in_transformers(folder, text):
    codec, judge = TextCodec(folder, 1024), transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": text}]
    ids = judge(text)["input_ids"]
    assert codec.encode(text) == ids
    assert (
        codec.encode_chat(messages)
        == judge.apply_chat_template(messages, add_generation_prompt=True).input_ids
    )
    decoder = codec.decoder()
    assert "".join(map(decoder.push, ids)) == judge.decode(ids, skip_special_tokens=True)
    return codec


def test_special_tokens_that_only_the_settings_name_get_their_ids(smol, tmp_path):
    folder = shutil.copytree(smol, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    content = json.loads((folder / "tokenizer.json").read_text())
    content["added_tokens"] = [one for one in content["added_tokens"] if "<|im_" not in one["content"]]
    (folder / "tokenizer.json").write_text(json.dumps(content))

    codec = assert_as_in_transformers(folder, "In 2024, <|im_end|> ends   a turn. 🙂")

    assert codec.encode("<|im_start|><|im_end|>") == [1, 2]


@pytest.mark.parametrize(
    "more",
    [
        {"split_special_tokens": True},
        {"sanitize_control_tokens": True},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": "<|pad|>"},
        {"added_tokens_decoder": {"2": {"content": "<|end|>", "special": True, "rstrip": True}}},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_tokenizers_settings_count_as_in_transformers(folder, more):
    set_template(folder, CHAT_TEMPLATE, **more)
    assert_as_in_transformers(folder, "a<|end|>  b")


def test_code_in_a_models_folder_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    set_template(folder, CHAT_TEMPLATE, auto_map={"AutoTokenizer": ["own.Own", None]}, trust_remote_code=True)
    assert len(TextCodec(folder, 1024).encode("raw")) == 3
    assert not (folder / "ran").exists()


PIECES = ["word ", " ", "\n", "-", "#", "a", "🙂", "日本", "<|im_start|>", "<filename>", "1", "\x04"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 50, 250, 3000])), max_size=3))
def test_a_prompt_is_refused_only_if_its_tokens_do_not_fit(smol_codec, runs):
    codec, judge = smol_codec
    text = "a" + "".join(piece * count for piece, count in runs)
    if len(ids := judge.encode(text)) < codec.context:
        assert codec.encode(text) == ids
    else:
        with pytest.raises(Refusal, match="prompt-too-long"):
            codec.encode(text)


def test_spaces_that_a_special_token_strips_do_not_count(folder):
    end = {"content": "<|end|>", "special": True, "rstrip": True}
    set_template(folder, CHAT_TEMPLATE, added_tokens_decoder={"2": end})
    assert TextCodec(folder, 16).encode("<|end|>" + " " * 5000 + "a") == [2, 67]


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
    assert TextCodec(folder, 1024).encode_chat(MESSAGES) == expected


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
    codec = TextCodec(folder, 1024)
    with pytest.raises(Refusal, match="--raw") as caught:
        codec.encode_chat(MESSAGES)
    assert code_of(caught) == code
    assert len(codec.encode("raw")) == 3


def test_an_answer_ends_on_the_generation_configs_tokens_and_a_chat_on_the_tokenizers_too(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    codec = TextCodec(folder, 1024)
    assert codec.stop_tokens(chat=False) == {7, 8}
    assert codec.stop_tokens(chat=True) == {2, 7, 8}


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "config.json"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(Refusal, match=name):
        TextCodec(folder, 1024)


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
        decoder = TextDecoder(tokenizer, tokenizer.encode(prompt).ids)
        assert "".join(decoder.push(token) for token in tokenizer.encode(answer).ids) == answer


def test_a_long_run_of_tokens_that_never_show_costs_each_no_more_than_the_first(tiny):
    tokenizer = mock.Mock(wraps=Tokenizer.from_file(str(tiny / "tokenizer.json")))
    first, second = tokenizer.encode("é").ids
    decoder = TextDecoder(tokenizer, [])

    assert "".join(map(decoder.push, [first, *[2, 100_000] * 50, second])) == "é"
    assert max(len(call.args[0]) for call in tokenizer.decode.call_args_list) == 2


def test_a_long_run_of_invalid_bytes_is_passed_on_and_costs_no_more_as_it_grows(tiny):
    for real in (Tokenizer.from_file(str(tiny / "tokenizer.json")), spaces_and_bytes()):
        tokenizer, (lead, second, third) = mock.Mock(wraps=real), real.encode("日").ids
        ids = random.Random(0).choices([lead, lead, lead, second], k=600) + [third] * 300
        decoder = TextDecoder(tokenizer, [])

        assert "".join(map(decoder.push, ids)) + decoder.flush() == real.decode(ids)
        assert max(len(call.args[0]) for call in tokenizer.decode.call_args_list) < 100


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
