"""Models with the config keys and the tokenizer files that their makers publish, at a tiny size.

A config that transformers has just saved is kinder: it has every default, and only today's keys.
"""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from flodl_deploy.supply.models.model import for_controller
from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.serving.text.codec import TextCodec

from .generic import error, opened, ours, stages_of, theirs
from .quantized import config_of, rewrite
from .rig import code_of
from .tiny import write_tokenizer
from .tiny_types import VOCAB, auto_class, make_tiny_type

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
TEXT = {**SIZES, "num_key_value_heads": 2, "vocab_size": VOCAB, "max_position_embeddings": 131072}
TOWER = {**SIZES, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
NOTES = {"torch_dtype": "bfloat16", "transformers_version": "4.51.0"}
YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
GROUPED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "norm_topk_prob": True}
GROUPED |= {"moe_intermediate_size": 32, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
OWN_CODE = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}
CONFIGS = {
    "gpt_oss": TEXT
    | {"attention_bias": True, "head_dim": 16, "hidden_act": "silu", "initial_context_length": 4096}
    | {"experts_per_token": 2, "num_experts_per_tok": 2, "num_local_experts": 4, "swiglu_limit": 7.0}
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "rope_theta": 150000}
    | {"rope_scaling": {**YARN, "factor": 32.0, "rope_type": "yarn", "truncate": False}},
    "deepseek_v3": TEXT
    | GROUPED
    | {"auto_map": OWN_CODE, "ep_size": 1, "moe_layer_freq": 1, "n_group": 2, "topk_group": 1}
    | {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    | {"routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    | {"num_key_value_heads": 4, "max_position_embeddings": 163840, "rope_theta": 10000}
    | {"rope_scaling": {**YARN, "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "type": "yarn"}},
    "qwen3_moe": TEXT
    | {"attention_bias": False, "decoder_sparse_step": 1, "head_dim": 32, "max_window_layers": 2}
    | {"mlp_only_layers": [], "moe_intermediate_size": 32, "norm_topk_prob": True, "num_experts": 8}
    | {"num_experts_per_tok": 2, "output_router_logits": False, "router_aux_loss_coef": 0.001}
    | {"rope_scaling": None, "rope_theta": 1e6, "sliding_window": None, "use_sliding_window": False},
    "glm4_moe": TEXT
    | GROUPED
    | {"attention_bias": True, "head_dim": 32, "partial_rotary_factor": 0.5, "n_group": 1, "topk_group": 1}
    | {"rope_scaling": None, "rope_theta": 1000000, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    "gemma3": {
        "eos_token_id": [1, 106],
        "mm_tokens_per_image": 4,
        "text_config": {**SIZES, "model_type": "gemma3_text", "vocab_size": VOCAB, "head_dim": 16}
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 24, "sliding_window": 8}
        | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        "vision_config": {**TOWER, "model_type": "siglip_vision_model", "vision_use_head": False},
    },
    "phi3": TEXT
    | {"attention_bias": False, "auto_map": {}, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "pad_token_id": 0}
    | {"max_position_embeddings": 16384, "original_max_position_embeddings": 16384}
    | {"rope_scaling": None, "rope_theta": 250000, "sliding_window": None},
    "mistral3": {
        "image_token_index": VOCAB,
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
        "text_config": {**TEXT, "model_type": "mistral", "head_dim": 32, "rope_theta": 1e9}
        | {"sliding_window": None},
        "vision_config": {**TOWER, "model_type": "pixtral", "head_dim": 16, "rope_theta": 10000.0},
    },
}


def publish(folder, kind):
    folder.mkdir()
    text = json.dumps({"model_type": kind, **CONFIGS[kind], **NOTES})
    (folder / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    torch.manual_seed(0)
    model = auto_class(type(config)).from_config(config, trust_remote_code=False)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn(weight.shape) * (weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.1)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)
    write_tokenizer(folder)
    return folder


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_published_config_gives_transformers_logits(tmp_path, kind):
    source = opened(publish(tmp_path / "model", kind))
    arch = source.model.architecture
    assert bool(source.model.tuned) == (kind == "qwen3_moe")
    assert arch.max_positions == {"deepseek_v3": 163840, "phi3": 16384}.get(kind, 131072)
    assert error(ours(stages_of(source, (0, 1, arch.layers))), theirs(tmp_path / "model")) < 1e-4


def test_awq_with_a_scaled_activation_is_refused_by_name(tmp_path):
    make_tiny_type(tmp_path / "plain", "starcoder2", intermediate_size=128)
    name = "model.layers.1.mlp.act.scales"
    tensors = load_file(tmp_path / "plain/model.safetensors") | {name: torch.rand(128)}
    with pytest.raises(Refusal, match=name) as caught:
        opened(rewrite(tmp_path / "plain", tmp_path / "model", tensors, quantization_config=config_of("awq")))
    assert code_of(caught) == "tensor-unexpected"


def test_a_parameter_is_not_taken_for_the_scale_of_an_activation(tmp_path):
    make_tiny_type(tmp_path / "plain", "gemma3n_text")
    tensors = load_file(tmp_path / "plain/model.safetensors")
    folder = rewrite(
        tmp_path / "plain", tmp_path / "model", tensors, quantization_config=config_of("fp8-blocks")
    )
    assert "model.layers.0.altup.correct_output_scale" in opened(folder).model.units["layer-0"]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))


def test_the_processors_chat_template_serves_where_the_tokenizer_has_none(folder):
    messages, own = [{"role": "user", "content": "hello"}], TextCodec(folder, 64)
    assert for_controller(["chat_template.json"]) == ["chat_template.json"]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    assert TextCodec(folder, 64).encode_chat(messages) == own.encode_chat(messages)

    own.tokenizer.chat_template = None
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    own.tokenizer.save_pretrained(folder)
    assert TextCodec(folder, 64).encode_chat(messages) == own.encode("hello", special_tokens=False)


@pytest.mark.parametrize(("size", "pieces"), [(131072, ["1", "2", "3"]), (128000, ["123"])])
def test_mistrals_vocabulary_splits_text_as_in_training_and_another_as_its_file_says(tmp_path, size, pieces):
    """Tekken takes digits one by one, and the file here has a pattern that takes three."""
    vocab = [*pre_tokenizers.ByteLevel.alphabet(), "12", "123"]
    vocab += [f"unused{index}" for index in range(size - len(vocab))]
    tokenizer = Tokenizer(models.BPE({one: at for at, one in enumerate(vocab)}, [("1", "2"), ("12", "3")]))
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast"}))
    config = {"model_type": "mistral3", **CONFIGS["mistral3"], **NOTES, "vocab_size": size}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert TextCodec(tmp_path, 64).encode("123", special_tokens=False) == list(map(vocab.index, pieces))
