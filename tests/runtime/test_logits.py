"""Stages against transformers, on tiny random models."""

import itertools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import HEAD, check_tensors, stage_units, units
from flodl_runtime.stage import weights
from flodl_runtime.stage.engine import load_stage
from flodl_runtime.stage.stored import index_tensors

from .rig import code_of
from .tiny import make_tiny_model

TOKENS = torch.randint(3, 259, (48,), generator=torch.Generator().manual_seed(0)).tolist()
CHUNKS = [0, 17, 19, 40, *range(41, 49)]  # prefill in three chunks, then decode from the cache
ROPES = {
    "linear": {"factor": 4.0},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 256},
}
YARN = {"rope_type": "yarn", **ROPES["yarn"]}
SLIDING = {"use_sliding_window": True, "sliding_window": 8}
CASES = {
    **{family: (family, {}) for family in ("llama", "mistral", "qwen2", "qwen3")},
    **{
        f"{family}-tied": (family, {"tie_word_embeddings": True})
        for family in ("llama", "mistral", "qwen2", "qwen3")
    },
    "sharded": ("llama", {"max_shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "no-shared-heads": ("llama", {"num_key_value_heads": 4, "head_dim": 24, "rms_norm_eps": 0.01}),
    "mistral-window": ("mistral", {"sliding_window": 8}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "mistral-some-windows": (
        "mistral",
        {"sliding_window": 8, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"] * 3},
    ),
    "qwen2-window": ("qwen2", {**SLIDING, "max_window_layers": 3}),
    "qwen2-window-old": ("qwen2", {**SLIDING, "max_window_layers": 3, "layer_types": None}),
    "qwen2-window-off": ("qwen2", {"sliding_window": 8, "max_window_layers": 0, "layer_types": None}),
    "qwen3-window": ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"] * 3}),
    "theta-old": ("llama", {"rope_theta": 500.0, "rope_scaling": None}),
    **{
        f"{kind}-old": ("llama", {"rope_scaling": {"type": kind, **rope}, "rope_theta": 500.0})
        for kind, rope in ROPES.items()
    },
    **{
        f"{kind}-new": ("qwen2", {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **rope}})
        for kind, rope in ROPES.items()
    },
    "yarn-tuned": ("qwen3", {"rope_scaling": {**YARN, "beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    "yarn-mscale": ("mistral", {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn-amplitude": ("llama", {"rope_scaling": {**YARN, "attention_factor": 0.8}}),
    "yarn-of-deepseek-r1": ("qwen3", {"rope_scaling": {**YARN, "attn_factor": 0.8782488562869419}}),
}


def architecture_of(folder):
    return parse_architecture(json.loads((folder / "config.json").read_text()))


@torch.inference_mode()
def ours(folder, precisions=("f32", "f32", "f32"), files=None):
    arch = architecture_of(folder)
    stages = [
        load_stage(
            arch,
            layers,
            files(layers) if files else sorted(folder.glob("*.safetensors")),
            parse_precision(precision),
        )
        for layers, precision in zip([(0, 1), (1, 4), (4, 6)], precisions, strict=True)
    ]
    caches = [stage.new_cache(64).fill_(torch.nan) for stage in stages]  # reading past the end would show
    logits = []
    for start, stop in itertools.pairwise(CHUNKS):
        x = stages[0].embed(TOKENS[start:stop])
        for stage, cache in zip(stages, caches, strict=True):
            x = stage.forward(x, cache, start)
        logits.append(stages[-1].logits(x))
    return torch.cat(logits)


@torch.inference_mode()
def theirs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case):
    family, options = CASES[case]
    folder = make_tiny_model(tmp_path, family, **options)
    found = index_tensors(folder.glob("*.safetensors"))
    check_tensors(architecture_of(folder), {name: (one.dtype, one.shape) for name, one in found.items()})
    torch.testing.assert_close(ours(folder), theirs(folder), atol=2e-4, rtol=0)


def test_a_head_stored_in_a_tied_checkpoint_is_used_as_transformers_uses_it(tmp_path):
    folder = make_tiny_model(tmp_path, tie_word_embeddings=True)
    tensors = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    tensors[HEAD] = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(ours(folder), theirs(folder), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("precisions", "error"), [(["f16"] * 3, 0.01), (["bf16", "f32", "f16"], 0.05)])
def test_narrow_precisions_stay_near_f32(tmp_path, precisions, error):
    folder = make_tiny_model(tmp_path, "qwen2", intermediate_size=600)
    exact = ours(folder)
    assert 0 < (ours(folder, precisions) - exact).norm() / exact.norm() < error


def test_one_file_per_unit_read_in_blocks_gives_the_same_logits(tiny, tmp_path, monkeypatch):
    arch, expected = architecture_of(tiny), ours(tiny)
    tensors = {name: one for path in tiny.glob("*.safetensors") for name, one in load_file(path).items()}
    for unit, names in units(arch).items():
        save_file({name: tensors[name].double() for name in names}, tmp_path / unit)
    monkeypatch.setattr(weights, "LOAD_BLOCK", 1000)
    got = ours(tiny, files=lambda layers: [tmp_path / unit for unit in stage_units(arch, *layers)])
    assert torch.equal(got, expected)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_file_cut_short_is_refused_by_name(tiny, tmp_path, keep):
    (tmp_path / "cut").write_bytes(next(tiny.glob("*.safetensors")).read_bytes()[:keep])
    with pytest.raises(Refusal, match=str(tmp_path / "cut")) as caught:
        load_stage(architecture_of(tiny), (0, 1), [tmp_path / "cut"])
    assert code_of(caught) == "weights-unreadable"


def test_files_without_the_stages_tensors_are_refused(tiny):
    with pytest.raises(Refusal) as caught:
        load_stage(architecture_of(tiny), (0, 6), sorted(tiny.glob("*.safetensors"))[:1])
    assert code_of(caught) == "tensor-missing"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_logits_of_a_cpu(tiny):
    device = "rocm" if torch.version.hip else "cuda"
    stage = load_stage(
        architecture_of(tiny), (0, 6), sorted(tiny.glob("*.safetensors")), parse_precision("f32"), device
    )
    cache = stage.new_cache(64)
    states = [stage.forward(stage.embed(TOKENS[a:b]), cache, a) for a, b in itertools.pairwise(CHUNKS)]
    torch.testing.assert_close(stage.logits(torch.cat(states)).cpu(), ours(tiny), atol=2e-3, rtol=0)
