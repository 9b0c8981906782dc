import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.memory import TORCH_BYTES, stage_footprint
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import HEAD, check_tensors, stage_units, units


def config(family, layers, hidden, intermediate, heads, kv_heads, vocab, **more):
    return {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "attention_dropout": 0.0,
        "rms_norm_eps": 1e-5,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.43.1",
        "use_cache": True,
        **more,
    }


LLAMA = {"pretraining_tp": 1, "rope_scaling": None, "attention_bias": False, "_name_or_path": "llama"}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA3 = {**LLAMA, "rope_scaling": LLAMA3_ROPE, "rope_theta": 5e5, "mlp_bias": False, "eos_token_id": [1, 2]}
SMOL = {
    **LLAMA,
    "is_llama_config": True,
    "rope_interleaved": False,
    "transformers.js_config": {"dtype": "q4"},
}
QWEN = {"use_sliding_window": False, "sliding_window": 32768, "max_window_layers": 21, "rope_theta": 1e6}
QWEN3 = {**QWEN, "sliding_window": None, "head_dim": 128, "attention_bias": False, "rope_scaling": None}
TIED = {"tie_word_embeddings": True}
PUBLISHED = {  # the model's settings, and its count of parameters
    "SmolLM2-135M": (config("llama", 30, 576, 1536, 9, 3, 49152, **SMOL, **TIED), 134_515_008),
    "Llama-2-7b": (config("llama", 32, 4096, 11008, 32, 32, 32000, **LLAMA), 6_738_415_616),
    "TinyLlama": (config("llama", 22, 2048, 5632, 32, 4, 32000, **LLAMA), 1_100_048_384),
    "Llama-3.2-1B": (config("llama", 16, 2048, 8192, 32, 8, 128256, **LLAMA3, **TIED), 1_235_814_400),
    "Mistral-7B": (config("mistral", 32, 4096, 14336, 32, 8, 32000, sliding_window=4096), 7_241_732_096),
    "Qwen2.5-0.5B": (
        config("qwen2", 24, 896, 4864, 14, 2, 151936, use_mrope=False, **QWEN, **TIED),
        494_032_768,
    ),
    "Qwen3-0.6B": (config("qwen3", 28, 1024, 3072, 16, 8, 151936, **QWEN3, **TIED), 596_049_920),
}
SMALL = config("llama", 4, 64, 128, 4, 2, 100)


def header(arch):
    return {name: ("BF16", shape) for unit in units(arch).values() for name, shape in unit.items()}


@pytest.mark.parametrize("name", PUBLISHED)
def test_known_models_parse_to_their_count_of_parameters(name):
    values, parameters = PUBLISHED[name]
    shapes = [shape for _, shape in header(parse_architecture(values)).values()]
    assert sum(shape[0] * (shape[1] if shape[1:] else 1) for shape in shapes) == parameters


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mrope_section": [1]}}, "mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"logit_softcapping": 30.0}, "logit_softcapping"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_what_is_not_handled_is_refused_by_name(change, named):
    with pytest.raises(Refusal, match=named) as caught:
        parse_architecture({**SMALL, **change})
    assert caught.value.permanent


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["yarn", "llama3", "qwen2", ""]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from([*LLAMA3_ROPE, "mscale", "type"]), inner)
    ),
    max_leaves=6,
)
KEYS = st.sampled_from(sorted({*SMALL, *LLAMA3, *QWEN3, "layer_types", "rope_parameters"}))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(sorted(PUBLISHED)), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_config_is_parsed_or_refused(name, changes):
    try:
        arch = parse_architecture({**PUBLISHED[name][0], **changes})
    except Refusal as refusal:
        assert refusal.permanent
    else:
        assert len(arch.windows) == arch.layers


def test_stages_get_the_ends_that_they_need():
    untied, tied = parse_architecture(SMALL), parse_architecture({**SMALL, **TIED})
    assert stage_units(untied, 0, 1) == ["embed", "layer-0"]
    assert stage_units(untied, 1, 3) == ["layer-1", "layer-2"]
    assert stage_units(untied, 3, 4) == ["layer-3", "norm", "head"]
    assert stage_units(tied, 3, 4) == ["layer-3", "norm", "embed"]
    assert stage_units(tied, 0, 4) == list(units(tied))


@pytest.mark.parametrize(
    ("name", "entry", "code"),
    [
        ("model.norm.weight", None, "tensor-missing"),
        ("model.norm.weight", ("F32", (65,)), "tensor-shape"),
        ("model.layers.0.mlp.up_proj.weight", ("I8", (128, 64)), "tensor-type"),
        ("model.layers.0.self_attn.q_proj.bias", ("F32", (64,)), "tensor-unexpected"),
    ],
)
def test_a_checkpoint_that_is_not_the_model_is_refused(name, entry, code):
    arch = parse_architecture(SMALL)
    found = {key: value for key, value in {**header(arch), name: entry}.items() if value}
    with pytest.raises(Refusal, match=name) as caught:
        check_tensors(arch, found)
    assert [finding.code for finding in caught.value.findings] == [code]


def test_stored_frequencies_pass_and_a_stored_head_unties():
    arch = parse_architecture({**SMALL, **TIED})
    found = {**header(arch), "model.layers.0.self_attn.rotary_emb.inv_freq": ("F32", (8,))}
    assert check_tensors(arch, found) == arch
    assert "head" in units(check_tensors(arch, {**found, HEAD: ("BF16", (100, 64))}))


@pytest.mark.parametrize("name", ["SmolLM2-135M", "TinyLlama"])
def test_memory_grows_with_the_range(name):
    arch = parse_architecture(PUBLISHED[name][0])

    def need(start, stop):
        return stage_footprint(
            arch, start, stop, precision=parse_precision("bf16"), context=512, max_requests=2
        ).ram

    for start in range(arch.layers - 1):
        for stop in range(start + 2, arch.layers + 1):
            assert need(start, stop) > max(need(start + 1, stop), need(start, stop - 1)) > TORCH_BYTES


def test_memory_counts_the_cache_of_each_request():
    arch = parse_architecture(PUBLISHED["Qwen3-0.6B"][0])
    one, two = (
        stage_footprint(arch, 0, 28, precision=parse_precision("bf16"), context=131072, max_requests=n).ram
        for n in (1, 2)
    )
    assert two - one == (14 << 30) + 8 * arch.vocab  # and a row of logits, with its copy
