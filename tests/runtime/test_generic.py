"""The generic family: checkpoints however they were saved, precisions, batching and a request's state."""

import json
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.serving.text.codec import TextCodec
from flodl_runtime.stage.backends.plain_torch import PlainTorch
from flodl_runtime.stage.caches import passes
from flodl_runtime.stage.generic import load, slices
from flodl_runtime.stage.kernels.library import SWITCH
from flodl_runtime.stage.layers import Span

from .generic import TABLES, error, opened, ours, stages_of, theirs
from .quantized import make_quantized, rewrite
from .rig import code_of
from .tiny import make_tiny_model
from .tiny_types import make_tiny_type

pytestmark = pytest.mark.slow
CUTS = (0, 2, 4)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("types")

    def folder(kind):
        if not (root / kind).exists():
            make_tiny_type(root / kind, kind)
        return root / kind

    return folder


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def assert_as_transformers(folder):
    source = opened(folder)
    assert source.model.description
    assert error(ours(stages_of(source, CUTS)), theirs(folder)) < 1e-4
    return source.model


def without(prefix):
    return lambda tensors: {name.removeprefix(prefix): one for name, one in tensors.items()}


UNREAD = ("score.weight", "model.vision_tower.norm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
SAVED = {
    "a base model": ("gpt2", without("transformer.")),
    "old masks": (
        "gpt2",
        lambda t: t | {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool)},
    ),
    "a head of its own": ("gpt2", lambda t: t | {"lm_head.weight": t["transformer.wte.weight"].flip(0)}),
    "only the head": ("gpt2", lambda t: {name.replace("transformer.wte", "lm_head"): t[name] for name in t}),
    "gamma and beta": (
        "bert-generation",
        lambda t: {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t[name] for name in t
        },
    ),
    "a tuned type with no prefix": ("llama", without("model.")),
    "a further layer": (
        "deepseek_v3",
        lambda t: t | {name.replace("layers.3.", "layers.4."): t[name] for name in t},
    ),
    "another head, a tower and an old buffer": (
        "llama",
        lambda t: t | dict.fromkeys(UNREAD, torch.ones(8)),
    ),
    "in 16 bits": ("gpt_oss", lambda t: {name: one.bfloat16() for name, one in t.items()}),
}


@pytest.mark.parametrize("case", SAVED)
def test_a_checkpoint_loads_however_it_was_saved(folders, tmp_path, case):
    kind, change = SAVED[case]
    model = assert_as_transformers(
        rewrite(folders(kind), tmp_path / "model", change(tensors_of(folders(kind))))
    )
    assert not any("layers.4." in name for unit in model.units.values() for name in unit)


def test_experts_load_fused_as_well_as_one_by_one(folders, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders("deepseek_v3"))
    fused = assert_as_transformers(rewrite(folders("deepseek_v3"), tmp_path / "model", model.state_dict()))
    assert "model.layers.1.mlp.experts.gate_up_proj" in fused.units["layer-1"]
    assert (
        "model.layers.1.mlp.experts.3.up_proj.weight" in opened(folders("deepseek_v3")).model.units["layer-1"]
    )


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"a_note": "that the tuned family does not know"},
        {"sliding_window": 8},  # which Llama's masks ignore
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_llama_that_the_tuned_family_cannot_honour_runs_in_transformers_layers(tmp_path, change):
    assert_as_transformers(make_tiny_model(tmp_path / "model", num_hidden_layers=4, **change))


def test_longrope_ends_where_it_would_turn_earlier_positions_anew(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    make_tiny_type(tmp_path / "model", "phi3", original_max_position_embeddings=64, rope_parameters=rope)
    assert assert_as_transformers(tmp_path / "model").architecture.max_positions == 64


def test_no_code_of_the_repository_runs(folders, tmp_path):
    ways = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    ways["attn_implementation"] = ways["_attn_implementation"] = "someone/kernel"
    folder = rewrite(folders("gpt2"), tmp_path / "model", tensors_of(folders("gpt2")), **ways)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert error(ours(stages_of(opened(folder), CUTS)), theirs(folders("gpt2"))) < 1e-4
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "tensor", "code", "named"),
    [
        ("model.layers.2.self_attn.o_proj.weight", None, "tensor-missing", "layers.2.self_attn.o_proj"),
        ("model.layers.2.mlp.experts.3.down_proj.weight", None, "tensor-shape", "layers.2.mlp.experts"),
        (
            "model.layers.2.mlp.experts.3.up_proj.weight",
            torch.ones(3, 64),
            "tensor-shape",
            "layers.2.mlp.experts",
        ),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "tensor-type", "model.norm"),
    ],
)
def test_a_checkpoint_that_is_not_the_model_is_refused(folders, tmp_path, name, tensor, code, named):
    tensors = {
        key: one
        for key, one in (tensors_of(folders("deepseek_v3")) | {name: tensor}).items()
        if one is not None
    }
    with pytest.raises(Refusal, match=named) as caught:
        opened(rewrite(folders("deepseek_v3"), tmp_path / "model", tensors))
    assert code_of(caught) == code


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "model.layers.4.input_layernorm.weight"),
        ("llama", "model.embed_norm.weight"),
        ("llama", "lm_head.bias"),
        ("gpt2", "h.2.attn.q_norm.weight"),
    ],
)
def test_a_weight_that_the_model_would_run_without_is_refused(folders, tmp_path, kind, name):
    with pytest.raises(Refusal, match=name) as caught:
        opened(rewrite(folders(kind), tmp_path / "model", tensors_of(folders(kind)) | {name: torch.ones(64)}))
    assert code_of(caught) == "tensor-unexpected"


def test_a_model_whose_stages_would_differ_from_it_is_refused(folders, monkeypatch):
    """Unless it is told its positions, Bamba starts each chunk at 0."""
    monkeypatch.setattr(slices, "_takes_positions", lambda forward: False)
    with pytest.raises(Refusal, match=r"bamba.*other logits"):
        opened(folders("bamba"))


def held_matrices(monkeypatch):
    held, original = [], load.Held.__init__

    def note(self, shape, experts, *others):
        held.extend(one for runs in experts for one in runs)
        original(self, shape, experts, *others)

    monkeypatch.setattr(load.Held, "__init__", note)
    return held


@pytest.mark.parametrize("kernels", ["", "torch"])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "deepseek_v3", "llama4_text"])
def test_narrow_precisions_shrink_every_matrix_and_stay_near_f32(folders, kind, kernels, monkeypatch):
    monkeypatch.setenv(SWITCH, kernels)
    source, exact, held = opened(folders(kind)), theirs(folders(kind)), held_matrices(monkeypatch)
    for precision, bits, allowed in (("f16", 16, 0.01), ("int8", 8.5, 0.1)):
        held.clear()
        got = ours(stages_of(source, (0, 4), precision))
        # The median, as rounding gives a few positions other experts.
        assert 0 < ((got - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < allowed
        size = sum(one.nbytes for one in held)
        assert size <= source.model.architecture.weight_bytes(0, 4, parse_precision(precision))
        numbers = sum(one.numel() for one in tensors_of(folders(kind)).values())
        assert 0.7 < size * 8 / bits / numbers < 1.2


@pytest.mark.parametrize("case", ["fp8-channel", "w4a16-asymmetric"])
def test_quantised_experts_keep_their_values_and_their_size(folders, tmp_path, case, monkeypatch):
    monkeypatch.setenv(SWITCH, "torch")
    plain, held = folders("qwen2_moe"), held_matrices(monkeypatch)
    values = make_quantized(plain, tmp_path / "model", case)
    widened = {name: one.half().float() for name, one in tensors_of(plain).items()}
    same = rewrite(plain, tmp_path / "same", widened | {name: one.float() for name, one in values.items()})
    source = opened(tmp_path / "model")
    got, expected = ours(stages_of(source, CUTS, "stored")), theirs(same)
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03
    assert sum(one.nbytes for one in held) < 1.2 * sum(one.size for one in source.model.files.values())


def test_gpt_oss_runs_from_its_mxfp4_checkpoint(folders, tmp_path, monkeypatch):
    monkeypatch.setenv(SWITCH, "torch")
    plain, seeded = tensors_of(folders("gpt_oss")), torch.Generator().manual_seed(0)
    packed = dict(plain)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=seeded)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8, generator=seeded)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = transformers.Mxfp4Config().to_dict()
    source = opened(rewrite(folders("gpt_oss"), tmp_path / "model", packed, quantization_config=config))
    expected = theirs(rewrite(folders("gpt_oss"), tmp_path / "same", plain))
    assert error(ours(stages_of(source, CUTS)), expected) < 1e-4


@torch.inference_mode()
def test_a_batch_reads_each_matrix_once_and_only_the_experts_that_it_uses(tmp_path, monkeypatch):
    make_tiny_type(tmp_path / "model", "olmoe", num_experts=32)
    monkeypatch.setenv(SWITCH, "torch")
    (stage,), read, linear = stages_of(opened(tmp_path / "model"), (0, 4)), [], PlainTorch.linear
    monkeypatch.setattr(
        PlainTorch, "linear", staticmethod(lambda x, one: read.append(id(one)) or linear(x, one))
    )
    (runner,) = passes([stage], "device", 64, 4)
    runner(stage.embed([7, 7]), [Span(table, 0, 1) for table in TABLES], [0, 1])
    assert len(read) == len(set(read)) == 4 * (4 + 2 * 3)


@torch.inference_mode()
def test_a_request_goes_on_from_a_shared_block_and_takes_a_draft_back(folders):
    (stage,), tokens = stages_of(opened(folders("gemma2")), (0, 4)), list(range(5, 45))
    (runner,) = passes([stage], "host", 64, 4)
    whole = runner(stage.embed(tokens), [Span(TABLES[0], 0, 40)], [0])
    runner.copy(0, 2)
    table = TABLES[0].copy()
    table[1] = 2
    runner(stage.embed([9, 9, 9]), [Span(table, 35, 3)], [1])
    torch.testing.assert_close(
        runner(stage.embed(tokens[35:]), [Span(table, 35, 5)], [1]), whole[35:], atol=1e-3, rtol=0
    )


@torch.inference_mode()
def test_a_recurrent_state_is_never_taken_back_and_ends_with_its_request(folders):
    (stage,) = stages_of(opened(folders("qwen3_next")), (0, 4))
    (runner,), x = passes([stage], "device", 64, 4), stage.embed(list(range(5, 15)))
    first = runner(x, [Span(TABLES[0], 0, 10)], [0])
    with pytest.raises(IndexError, match="cannot go back"):
        runner(x[8:], [Span(TABLES[0], 8, 2)], [0])
    assert torch.equal(runner(x, [Span(TABLES[0], 0, 10)], [0]), first)
    assert torch.equal(runner(x, [Span(TABLES[0], 0, 10)], [5]), first)
    assert list(runner._caches) == [5]


def test_a_sentencepiece_model_stands_in_for_tokenizer_json(folders, tmp_path):
    folder = shutil.copytree(
        folders("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    with (folder / "tokenizer.model").open("wb") as file:
        lines, options = (
            iter(["the cat sat on the mat"]),
            {"model_type": "bpe", "vocab_size": 24, "minloglevel": 2},
        )
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    (sent := tmp_path / "sent").mkdir()
    for name, file in opened(folder).model.controller_files().items():
        shutil.copy(file, sent / name)
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode("the mat")
    assert TextCodec(sent, 64).encode("the mat")[-len(expected) :] == expected


def test_a_description_is_small_and_the_same_each_time(folders):
    one, other = (opened(folders("deepseek_v3")).model.description.to_json() for _ in range(2))
    assert one == other and len(json.dumps(one)) < 12_000
