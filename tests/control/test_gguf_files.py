"""Finding, reading and refusing GGUF files, on the control node and on the hub."""

import os
import shutil
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_deploy.supply.models.gguf.checkpoint import read_checkpoint
from flodl_deploy.supply.models.gguf.files import tagged
from flodl_modules.module_utils.base.findings import Refusal
from tests.runtime.ggufs import TYPES, header_of, quantized, tensors_of, write
from tests.runtime.tiny import make_tiny_model

from .test_models import code_of, download_all, open_source

PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    folder = make_tiny_model(tmp_path_factory.mktemp("model"))
    return header_of(folder), tensors_of(folder)


@pytest.fixture(scope="module")
def published(content, tmp_path_factory):
    """As on the hub: one model in several quantisations, of which one is split."""
    (header, tensors), folder = content, tmp_path_factory.mktemp("published")
    (folder / "Q8_0").mkdir()
    write(folder / "tiny-Q4_0.gguf", header, quantized(tensors, "Q4_0"))
    write(folder / "whole.gguf", header, quantized(tensors, "Q8_0"))
    write(folder / "Q8_0/tiny-Q8_0.gguf", header, quantized(tensors, "Q8_0"), split_max_tensors=23)
    return folder


@pytest.fixture
def hub(hub, published):
    hub.folder = published
    return hub


def units_of(source, slots=0):
    """Each unit's tensors and their bytes."""
    found = {}
    for unit, tensors in source.model.units.items():
        with source.unit(unit, slots) as upload:
            data = upload.read(0, upload.size)
        for name, at in reversed(tensors.items()):
            data, found[unit, name] = data[: at.start - at.stop], data[at.start - at.stop :]
    return found


def finding_of(model):
    with pytest.raises(Refusal) as caught:
        assert open_source(model).model.architecture
    return caught.value.findings[0]


def test_a_split_model_is_the_whole_one_from_any_part_and_from_the_hub(hub, published):
    expected = units_of(open_source(published / "whole.gguf"))
    assert units_of(open_source(published / PARTS[1])) == expected

    streamed = open_source("lab/tiny:q8_0", cache_gb=0.0002)
    assert units_of(streamed, streamed.slots_for(streamed.model.units)) == expected
    assert not list(streamed.model.folder.rglob("*.gguf"))

    download_all(open_source("lab/tiny:q8_0"))
    hub.credentials.clear()
    assert units_of(open_source("lab/tiny:q8_0")) == expected
    assert hub.credentials == []


def test_planning_reads_headers_and_a_stage_costs_only_its_own_parts(hub, published):
    source = open_source("lab/tiny:Q8_0")
    assert source.model.architecture.layers == 6
    assert hub.sent <= len(PARTS) << 16
    source.download(["layer-0"], lambda text: None)
    assert [name for name in PARTS if source.model.is_here(name)] == PARTS[:1]
    assert all(".layers.3." in name for name in source.model.units["layer-3"])


def test_a_header_that_was_damaged_on_its_way_is_found_and_read_again(hub, content, tmp_path):
    hub.folder, (header, tensors) = tmp_path, content
    write(tmp_path / "tiny-F32.gguf", header, tensors)
    source = open_source("lab/tiny:F32")
    config = source.model.folder / "config.json"
    config.write_text(config.read_text().replace("10000.0", "10001.0"))
    assert code_of(lambda: source.learn_hashes(["embed"], print)) == "download-corrupt"
    assert open_source("lab/tiny:F32").model.config["rope_parameters"]["rope_theta"] == 10000


def test_a_second_run_changes_nothing_and_a_new_file_is_read_anew(hub, content, tmp_path, tmp_path_factory):
    (header, tensors), scratch = content, tmp_path_factory.mktemp("run")
    file = write(tmp_path_factory.mktemp("own") / "sha256-0123", header, tensors)
    foreseen = open_source(file, scratch=scratch).model.signature
    assert list(tmp_path.iterdir()) == []
    first = open_source(file).model
    times = {path: os.lstat(path).st_mtime_ns for path in tmp_path.rglob("*")}
    assert open_source(file).model == first and first.signature == foreseen
    assert {path: os.lstat(path).st_mtime_ns for path in tmp_path.rglob("*")} == times

    (first.folder / "tokenizer.json").write_text("{}")
    assert (open_source(file).model.folder / "tokenizer.json").read_text() != "{}"
    write(file, {**header, "llama.context_length": 77, "general.sampling.temp": 0.6}, tensors)
    second = open_source(file).model
    assert second.architecture.max_positions == 77 and not first.folder.exists()
    assert '"temperature": 0.6' in (second.folder / "generation_config.json").read_text()


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K", ["m.Q4_K.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("Q2_K_XL", [f"UD-Q2_K_XL/m-0000{part}-of-00002.gguf" for part in (1, 2)]),
        ("a-Q8_0.gguf", ["a-Q8_0.gguf"]),
        *(("Q8_0", "unknown-model"), ("Q5_K_M", "unknown-model"), ("Q6_K", "incomplete-model")),
    ],
)
def test_a_tag_names_one_model(tag, expected):
    present = ["m.Q4_K.gguf", "m-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-f16.gguf", "m-BF16.gguf"]
    present += ["mmproj-F16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "m-Q6_K-00002-of-00002.gguf", "README.md"]
    present += [f"UD-Q2_K_XL/m-0000{part}-of-00002.gguf" for part in (1, 2)]
    if isinstance(expected, str):
        assert code_of(lambda: tagged("lab/m", tag, present)) == expected
    else:
        assert tagged("lab/m", tag, present) == expected


def test_a_name_that_is_no_one_model_gets_the_choices(hub, published):
    for name in ("lab/tiny", "lab/tiny:Q6_K", published):
        assert "tiny-Q4_0.gguf" in finding_of(name).fix
    assert finding_of(published / "absent.gguf").code == "unknown-model"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda data: data[:-40], "ends before"),
        (lambda data: data[:1000], "ends before its header"),
        (lambda data: b"", "does not begin as"),
        (lambda data: b"version https://git-lfs", "does not begin as"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "more than"),
        (lambda data: data.replace(struct.pack("<IQ", 5, 259), struct.pack("<IQ", 5, 1 << 60)), "more than"),
    ],
)
def test_a_truncated_or_foreign_file_is_refused_by_name(hub, published, tmp_path, change, said):
    (tmp_path / "bad-Q4_0.gguf").write_bytes(change((published / "tiny-Q4_0.gguf").read_bytes()))
    hub.folder = tmp_path
    for finding in map(finding_of, [tmp_path / "bad-Q4_0.gguf", "lab/tiny:Q4_0"]):
        assert "bad-Q4_0.gguf" in finding.cause and said in finding.cause and finding.fix


def test_parts_that_are_missing_or_renamed_are_refused_by_name(hub, published, tmp_path):
    shutil.copytree(published / "Q8_0", tmp_path / "Q8_0")
    (tmp_path / PARTS[1]).rename(tmp_path / "alone.gguf")
    assert PARTS[1][5:] in finding_of(tmp_path / PARTS[0]).cause
    assert "alone.gguf is part 2 of 3" in finding_of(tmp_path / "alone.gguf").cause


@pytest.mark.parametrize(
    ("keys", "tensors", "said"),
    [
        ({"general.architecture": "rwkv7"}, {}, "rwkv7"),
        ({"general.type": "adapter"}, {}, "adapter"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "clamp_kqv"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv"),
        ({"llama.block_count": None}, {}, "block_count"),
        ({"tokenizer.ggml.pre": "kimi-k2"}, {}, "kimi-k2"),
        ({"tokenizer.ggml.pre": None}, {}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.model": None}, {}, "no tokenizer"),
        ({}, {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}, "rope_freqs"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "attn_q.scale"),
        (
            {},
            {
                "blk.0.attn_q.weight": (
                    np.zeros((64, gguf.GGML_QUANT_SIZES[TYPES.Q8_1][1]), np.uint8),
                    TYPES.Q8_1,
                )
            },
            "Q8_1",
        ),
    ],
)
def test_what_we_would_not_compute_as_llama_cpp_does_is_refused_by_name(
    hub, content, tmp_path, keys, tensors, said
):
    finding = finding_of(write(tmp_path / "odd.gguf", content[0] | keys, content[1] | tensors))
    assert finding.code == "unsupported-gguf" and "odd.gguf" in finding.cause and said in finding.cause


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 700) | st.integers(4000, 8000), st.integers(0, 255)), max_size=3))
def test_a_damaged_header_is_read_or_refused(published, changes):
    data = bytearray((published / "tiny-Q4_0.gguf").read_bytes())
    for place, value in changes:
        data[place] = value
    try:
        found = read_checkpoint({"m": len(data)}, lambda name, start, stop: bytes(data[start:stop]))
    except Refusal as refusal:
        assert changes and refusal.findings[0].cause.startswith("m ")
    else:
        assert all(0 < one.start < one.stop <= len(data) for one in found.tensors.values())
