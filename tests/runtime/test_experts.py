"""Routed experts and Granite's multipliers in the tuned layers, and the models that fused layers decline."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from unicorn import arm64_const

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.architecture import parse_architecture, without_defaults
from flodl_modules.module_utils.model.experts import LAYOUTS
from flodl_modules.module_utils.model.memory import PREFILL_CHUNK, _activation_bytes, weight_bytes
from flodl_modules.module_utils.model.precision import F32, parse_precision
from flodl_modules.module_utils.model.tensors import as_stored, check_tensors, file_bytes, units
from flodl_runtime.stage.backends import choose_backend, cpu_kernels
from flodl_runtime.stage.backends.gpu_kernels import GpuKernels
from flodl_runtime.stage.engine import load_stage
from flodl_runtime.stage.families.llama import Llama, LlamaStage
from flodl_runtime.stage.formats.pack import pack_file
from flodl_runtime.stage.kernels.build import libraries
from flodl_runtime.stage.kernels.library import SWITCH, Library
from flodl_runtime.stage.layers import Span, StageWeights
from flodl_runtime.stage.stored import index_tensors, readable_layers
from flodl_runtime.stage.weights import load_tensors

from .arm import Emulated
from .test_architecture import SMALL, VALUES, config
from .test_kernels import ERRORS, NAMES, TOKENS, load, logits
from .test_logits import architecture_of, ours, theirs
from .tiny import make_tiny_model

CPU = torch.device("cpu")
needs_kernels = pytest.mark.skipif(not NAMES, reason="needs AVX2 or NEON")
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
QWEN = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "head_dim": 32}
CASES = {
    "granite": ("granite", {**MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", {**MULTIPLIERS, "tie_word_embeddings": True, "attention_bias": True}),
    "granitemoe-all-chosen": (
        "granitemoe",
        {**MULTIPLIERS, "num_local_experts": 3, "num_experts_per_tok": 3},
    ),
    "mixtral": ("mixtral", {"rope_scaling": None}),  # and so no rope_theta
    "mixtral-window": ("mixtral", {"sliding_window": 8, "num_experts_per_tok": 1}),
    "qwen3_moe": ("qwen3_moe", {**QWEN, "norm_topk_prob": True}),
    "qwen3_moe-window": (
        "qwen3_moe",
        {**QWEN, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3},
    ),
}
STACKED = ["granitemoe", "mixtral", "qwen3_moe"]


def check_against_transformers(folder, monkeypatch):
    found = index_tensors(folder.glob("*.safetensors"))
    check_tensors(architecture_of(folder), {name: (one.dtype, one.shape) for name, one in found.items()})
    expected = theirs(folder)
    for kernels in [*NAMES, "torch"]:
        monkeypatch.setenv(SWITCH, kernels)
        torch.testing.assert_close(ours(folder), expected, atol=2e-4, rtol=0)
    return as_stored(architecture_of(folder), found)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case, monkeypatch):
    family, options = CASES[case]
    check_against_transformers(make_tiny_model(tmp_path, family, **options), monkeypatch)


@pytest.mark.parametrize("family", STACKED)
def test_experts_that_are_saved_as_transformers_holds_them_give_its_logits(tmp_path, family, monkeypatch):
    first = make_tiny_model(tmp_path / "first", family, **CASES[family][1])
    model = transformers.AutoModelForCausalLM.from_pretrained(first)
    model.save_pretrained(tmp_path / "second", save_original_format=False)
    assert check_against_transformers(tmp_path / "second", monkeypatch).experts.layout in LAYOUTS[3:]


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Its experts are stacked, more than a panel of the router, and of no size that fills a vector."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 70, "intermediate_size": 150, "head_dim": 18}
    experts = {"num_local_experts": 35, "num_experts_per_tok": 3, "residual_multiplier": 0.8}
    folder = tmp_path_factory.mktemp("sparse")
    return make_tiny_model(folder, "granitemoe", **sizes, **experts, attention_multiplier=0.2)


def usual_error(stage, folder, precision, cuts):
    """One layer against torch. Rounding may give a token another expert, so the worst quarter is left out."""

    def outputs(one):
        cache, chunks = one.new_cache(cuts[-1], 1), itertools.pairwise(cuts)
        return torch.cat([one.forward(one.embed(TOKENS[a:b]), cache, a, only=1) for a, b in chunks])

    expected = outputs(load(folder, precision.replace("bf16", "mixed"), "torch")).float()
    return ((outputs(stage) - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.75)


@pytest.mark.parametrize("kernels", NAMES)
@pytest.mark.parametrize("precision", ERRORS)
def test_kernels_agree_with_torch_and_with_themselves_in_any_chunks(sparse, precision, kernels):
    stage = load(sparse, precision, kernels)
    assert usual_error(stage, sparse, precision, [0, 90]) < ERRORS[precision]
    assert torch.equal(logits(stage, itertools.accumulate(range(1, 13))), logits(stage, []))


@pytest.mark.parametrize("kernels", NAMES)
@pytest.mark.parametrize("precision", ["bf16", "int4"])
def test_a_request_is_the_same_on_many_threads_and_beside_one_that_is_not_finite(sparse, precision, kernels):
    alone = load(sparse, precision, kernels)
    expected = alone.forward(alone.embed(TOKENS), alone.new_cache(90), 0)
    torch.set_num_threads(5)
    try:
        stage = load(sparse, precision, kernels)
    finally:
        torch.set_num_threads(1)
    cache = stage.new_cache(4 * 32)
    for start, stop in itertools.pairwise([0, 70, *range(71, 91)]):
        x = stage.embed([1, *TOKENS[start:stop]])
        x[0, 5] = torch.nan if start % 2 else torch.inf
        got = stage.run(x, cache, [Span(np.int32([3]), 0, 1), Span(np.int32([0, 1, 2]), start, stop - start)])
        assert not got[0].isfinite().any()
        assert torch.equal(got[1:], expected[start:stop])


@pytest.mark.parametrize(
    ("kernels", "model", "precision"), [("neon", "A72", "f32"), ("neon-dot", "MAX", "int4")]
)
def test_neon_agrees_with_torch_on_an_emulated_cpu(sparse, kernels, model, precision, monkeypatch):
    code = Emulated(libraries()[f"{kernels}.so"], getattr(arm64_const, f"UC_CPU_ARM64_{model}"))
    with monkeypatch.context() as patch:
        patch.setattr(cpu_kernels, "choose_library", lambda: Library(kernels, code))
        stage = load(sparse, precision, kernels)
    assert usual_error(stage, sparse, precision, [0, 30, 31]) < ERRORS[precision]


def first_layer(folder, precision=F32):
    found, arch = index_tensors(folder.glob("*.safetensors"), precision), architecture_of(folder)
    tensors = load_tensors(found, Llama().tensor_shapes(arch, (0, 1), found), precision, CPU, lambda *_: None)
    return StageWeights(arch, (0, 1), precision, tensors)


@pytest.mark.parametrize("kernels", [*NAMES, "torch"])
def test_a_token_is_multiplied_by_its_own_experts_alone(sparse, kernels, monkeypatch):
    monkeypatch.setenv(SWITCH, kernels)

    def is_spoiled_by(expert):
        weights = first_layer(sparse)
        weights.tensors["model.layers.0.block_sparse_moe.output_linear.weight"][expert] = torch.nan
        stage = Llama().build(weights, choose_backend("cpu"))
        return bool(stage.forward(stage.embed([7]), stage.new_cache(1), 0).isnan().any())

    assert sum(map(is_spoiled_by, range(35))) == 3


@pytest.mark.parametrize("name", ["bf16", "fp8", "int4"])
def test_a_host_packs_stacked_experts_as_a_stage_would_and_never_the_router(sparse, tmp_path, name):
    arch, precision, file = architecture_of(sparse), parse_precision(name), tmp_path / "packed.safetensors"
    pack_file(sparse / "model.safetensors", file, precision)

    assert file.stat().st_size <= file_bytes(index_tensors([sparse / "model.safetensors"]), precision)
    assert readable_layers(arch, [file], precision) == set(units(arch))
    expected = logits(load_stage(arch, (0, 2), [sparse / "model.safetensors"], precision), [])
    assert torch.equal(logits(load_stage(arch, (0, 2), [file], precision), []), expected)
    tensors = first_layer(sparse, precision).tensors
    assert isinstance(tensors["model.layers.0.block_sparse_moe.router.layer.weight"], torch.Tensor)
    held = sum(tensor.nbytes for tensor in tensors.values())
    assert held < weight_bytes(arch, 0, 1, precision) < 3 * held < 2 * weight_bytes(arch, 0, 1, F32)


@needs_kernels
def test_the_kernels_scratch_memory_stays_within_the_estimate(sparse):
    stage = load(sparse, "f32", NAMES[0])
    stage.forward(stage.embed([5] * PREFILL_CHUNK), stage.new_cache(PREFILL_CHUNK), 0)
    assert stage._workers._scratch.nbytes < sum(_activation_bytes(stage.arch)) * 0.8


def with_new_field(record, value):
    kind = dataclasses.make_dataclass("Later", [("softcap", float, 0.0)], bases=(type(record),), frozen=True)
    return kind(**vars(record), softcap=value)


@needs_kernels
@pytest.mark.parametrize("part", ["", "rope", "experts"])
def test_an_option_that_is_added_later_is_declined_for_the_models_that_use_it(sparse, part):
    def kernel(value):
        weights = first_layer(sparse)
        later = with_new_field(getattr(weights.arch, part, weights.arch), value)
        arch = dataclasses.replace(weights.arch, **{part: later}) if part else later
        return Llama().build(weights._replace(arch=arch), choose_backend("cpu")).kernel

    assert kernel(0.0) == NAMES[0]
    assert kernel(30.0) == f"torch ({NAMES[0]} does not compute {part or 'softcap'})"


def test_the_gpu_kernels_decline_experts(sparse):
    stage = Llama().build(first_layer(sparse), GpuKernels("triton", CPU))
    assert isinstance(stage, LlamaStage)
    assert stage.kernel == "torch (triton does not compute experts)"


def test_options_that_a_model_does_not_use_stay_out_of_a_stored_layouts_digest():
    fields = dataclasses.asdict(parse_architecture(SMALL), dict_factory=without_defaults)
    assert " ".join(fields) == (
        "family layers hidden intermediate heads kv_heads head_dim vocab max_positions tied norm_eps rope "
        "qkv_bias output_bias mlp_bias qk_norm windows"
    )
    assert " ".join(fields["rope"]) == "kind theta factor trained slow fast truncate amplitude"


routed = functools.partial(config, output_router_logits=False, router_aux_loss_coef=0.001)
GRANITE = {**MULTIPLIERS, "tie_word_embeddings": True, "num_local_experts": 32, "num_experts_per_tok": 8}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None}
QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    **{"decoder_sparse_step": 1, "mlp_only_layers": [], "head_dim": 128, "max_window_layers": 48},
}
PUBLISHED = {  # the model's settings, and its count of parameters
    "granite-3.1-1b-a400m": (routed("granitemoe", 24, 1024, 512, 16, 8, 49155, **GRANITE), 1_334_628_352),
    "Mixtral-8x7B": (routed("mixtral", 32, 4096, 14336, 32, 8, 32000, **MIXTRAL), 46_702_792_704),
    "Qwen3-30B-A3B": (routed("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, **QWEN3), 30_532_122_624),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_known_models_parse_to_their_count_of_parameters(name):
    values, parameters = PUBLISHED[name]
    shapes = [shape for unit in units(parse_architecture(values)).values() for shape in unit.values()]
    assert sum(map(math.prod, shapes)) == parameters


@pytest.mark.parametrize("family", ["granite", *STACKED])
def test_a_key_that_is_left_out_means_what_it_does_to_transformers(family):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 16}
    sizes["vocab_size"] = 100
    whole = transformers.AutoConfig.for_model(family, **sizes).to_dict()
    assert parse_architecture({"model_type": family, **sizes}) == parse_architecture(whole)


@pytest.mark.parametrize(
    "change",
    [
        {"mlp_only_layers": [0]},
        {"decoder_sparse_step": 2},
        {"shared_expert_intermediate_size": 64},
        {"num_experts_per_tok": 129},
        {"num_experts": 10**6},
        {"num_local_experts": 64},
        {"residual_multiplier": 0.5},
        {"layer_types": ["sliding_attention", "full_attention"] * 24},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_tuned_family_refuses_by_name_what_it_does_not_compute(change):
    with pytest.raises(Refusal, match=next(iter(change))):
        parse_architecture({**PUBLISHED["Qwen3-30B-A3B"][0], **change})


KEYS = st.sampled_from(sorted({*GRANITE, *MIXTRAL, *QWEN3, "layer_types"}))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(sorted(PUBLISHED)), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_config_is_parsed_or_refused(name, changes):
    try:
        experts = parse_architecture({**PUBLISHED[name][0], **changes}).experts
    except Refusal as refusal:
        assert refusal.permanent
    else:
        assert 1 <= experts.per_token <= experts.count
