"""A tiny random checkpoint of any type that transformers knows, made by shrinking its default config."""

import contextlib
import dataclasses
from unittest import mock

import torch
import transformers

from .tiny import write_tokenizer

VOCAB, WINDOW = 259, 8
# A config gets each of these keys that it has.
_SIZES = {
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers n_shared_experts
        indexer_kv_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk swa_num_key_value_heads linear_num_key_heads
        o_groups heads_per_ngram split_ngram_parts
        max_window_layers sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers
        layer_group_size zero_expert_num index_topk_blocks num_global_key_value_heads""",
    4: """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers num_attention_heads n_head
        n_heads num_heads attention_heads decoder_attention_heads num_kv_heads swa_num_attention_heads
        linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts
        index_block_size indexer_compress_ratio""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        local_attention keep_window_size index_topk indexer_budget chunk_size mamba_chunk_size block_size
        floor_scale log_scaling_n_floor rel_extent qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state
        ssm_state_size state_size time_step_rank mamba_dt_rank mamba_n_heads mamba_num_heads laurel_rank
        adapter_rank hc_lowrank loop_gate_rank make_ngram_vocab_size_divisible_by""",
    16: """head_dim global_head_dim swa_head_dim v_head_dim qk_head_dim kv_channels d_head dim_head
        linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim mamba_d_head
        mamba_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input router_hidden_size
        query_pre_attn_scalar block_multiple_of""",
    32: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_intermediate_size shared_experts_intermediate_size moe_shared_expert_intermediate_size""",
    # With few heads, an indexer scores many positions 0, and its choice among those is arbitrary.
    48: "index_n_heads index_num_heads indexer_n_heads",
    64: "hidden_size n_embd d_model embedding_dim lru_width word_embed_proj_dim ple_embed_dim",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size dff
        mlp_only_intermediate_size ffn_dim ffn_hidden_size d_inner dim_ff decoder_ffn_dim
        ngram_vocab_size_base""",
    128: "max_position_embeddings original_max_position_embeddings n_positions n_ctx max_seq_len",
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
TOWER = dict.fromkeys(("num_hidden_layers", "depth", "num_blocks", "conf_num_hidden_layers"), 1)
_LATENT = "num_attention_heads q_lora_rank kv_lora_rank head_dim qk_nope_head_dim v_head_dim".split()  # noqa: SIM905
_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONV = {"layer_types": ["conv", "full_attention"] * 2}
_SHARING = {"num_hidden_layers": 6, "layer_types": _MIXED["layer_types"][:2] * 3, "num_kv_shared_layers": 2}
# What a type needs besides, to be valid or to have each kind of its layers.
SPECIAL = {
    "bert-generation": {"is_decoder": True},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1], "adapter_in_dim": 64, "adapter_out_dim": 64},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": {
        **{f"swa_{key}": SIZES[key] for key in _LATENT},
        "swa_num_key_value_heads": 4,
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
    },
    "dory": {"num_hidden_layers": 6, "n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "emu3": {"vocabulary_map": {"<image>": 258}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "codebook_size": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3_text": _MIXED,
    "gemma3n_text": _SHARING,
    "gemma4_text": _SHARING,
    "gemma4_unified_text": _SHARING,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _LINEAR,
    "hrm_text": {"num_hidden_layers": 16, "num_layers_per_stack": 2},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _LINEAR,
    "kolibri1_1": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "indexed_attention"] * 3,
        "index_layers": [1, 5],
        "kv_source_layers": [0, 1, 2, 1, 4, 5],
        "index_compression": 2,
        "index_num_heads": 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "lfm2": _CONV,
    "lfm2_moe": _CONV,
    "llama4_vision_model": {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "xlstm": {"qk_dim_factor": 1.0},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
}


def _settings(kind, *, tower=False):
    """The arguments that make a config of this class tiny."""
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    settings = {key: size for key, size in (SIZES | TOWER if tower else SIZES).items() if key in fields}
    if "kv_lora_rank" in fields:  # latent attention has a key for each head, and rotates a part of it
        settings |= {
            key: size for key, size in (("num_key_value_heads", 4), ("head_dim", 8)) if key in fields
        }
    settings |= {"use_sliding_window": True} if "use_sliding_window" in fields else {}
    for key, token in (("pad", 0), ("bos", 1), ("eos", 2), ("cls", 1), ("sep", 2)):
        if f"{key}_token_id" in fields:
            settings[f"{key}_token_id"] = token
    if parts := [name for name in kind.sub_configs if name not in SPECIAL.get(kind.model_type, ())]:
        usual = kind()
        for name in parts:
            if part := getattr(usual, name):
                own = _settings(type(part), tower=name != "text_config")
                settings[name] = {"model_type": part.model_type, **own} if part.model_type else own
    return settings | SPECIAL.get(kind.model_type, {})


@contextlib.contextmanager
def without_timm():
    """Gemma 3n's image tower needs timm, which we do not install."""
    original = transformers.AutoModel.from_config

    def tower(config, **options):
        return torch.nn.Module() if config.model_type == "gemma3n_vision" else original(config, **options)

    with mock.patch.object(transformers.AutoModel, "from_config", tower):
        yield


def auto_class(kind):
    is_multimodal = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


@without_timm()
def make_tiny_type(folder, model_type, **changes):
    """Save a model of this type in the folder, with any towers, and return it."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_settings(kind) | changes)
    torch.manual_seed(0)
    model = auto_class(kind).from_config(config).eval()
    with torch.no_grad():  # transformers starts many weights at values that would hide mistakes
        for name, weight in model.named_parameters():
            is_matrix = weight.dim() > 1 and "A_log" not in name
            weight += torch.randn(weight.shape) * (weight.shape[-1] ** -0.5 if is_matrix else 0.1)
        for table in (one for one in model.modules() if getattr(one, "padding_idx", None) == 0):
            for weight in table.parameters(recurse=False):
                weight[0] = 0  # as training leaves it
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model
