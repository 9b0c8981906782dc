"""A model's shape, read from config.json as transformers reads it. What we cannot honour is refused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from ..base.findings import refuse
from .keys import Keys, invalid, show, unsupported
from .rope import Rope, parse_rope

MAX_LAYERS = 4096
CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_DEFAULT_KV_HEADS = {"llama": None, "mistral": 8, "qwen2": 32, "qwen3": 32}
_DEFAULT_POSITIONS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}

# Keys that leave the logits alone: notes on origin, training settings, and defaults for generation.
_HARMLESS = frozenset(
    """
    name_or_path transformers_version transformers.js_config torch_dtype dtype is_llama_config
    unsloth_version unsloth_fixed attn_implementation use_flash_attention use_flash_attn use_cache
    initializer_range attention_dropout gradient_checkpointing pretraining_tp use_bfloat16 torchscript
    return_dict return_dict_in_generate output_attentions output_hidden_states output_scores output_past
    chunk_size_feed_forward tf_legacy_loss id2label label2id num_labels problem_type finetuning_task
    task_specific_params tokenizer_class prefix is_decoder max_sequence_length model_max_length seq_length
    max_length min_length max_new_tokens do_sample temperature top_k top_p typical_p early_stopping
    num_beams num_beam_groups num_return_sequences diversity_penalty repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size remove_invalid_values
    """.split()  # noqa: SIM905 - a list would take a line a word
)
# Keys that change the logits, with the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "tie_encoder_decoder": (False,),
    "pruned_heads": ({},),
}


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    tied: bool
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]  # per layer: how many positions a token sees, itself included


def parse_architecture(config: Mapping[str, Any]) -> Architecture:
    if not isinstance(config, Mapping):
        raise invalid("is not a JSON object")
    keys = Keys(config)
    family = _family(keys)
    _refuse_other_code(keys)
    layers = keys.count("num_hidden_layers", most=MAX_LAYERS)
    hidden, heads = keys.count("hidden_size"), keys.count("num_attention_heads")
    kv_heads = keys.count_or_null("num_key_value_heads", _DEFAULT_KV_HEADS[family]) or heads
    head_dim = keys.count("head_dim", 128 if family == "qwen3" else hidden // heads)
    if heads % kv_heads:
        raise invalid(f"has {heads} attention heads, not a multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2:
        raise invalid(f"gives an odd head_dim ({head_dim})")
    if family in ("mistral", "qwen2"):
        keys.require("attention_bias", family == "qwen2")
    if family != "llama":
        keys.require("mlp_bias", False)
    attention_bias = family in ("llama", "qwen3") and keys.flag("attention_bias")
    positions = keys.count("max_position_embeddings", _DEFAULT_POSITIONS[family])
    rope = parse_rope(keys, positions)
    architecture = Architecture(
        family=family,
        layers=layers,
        hidden=hidden,
        intermediate=keys.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=keys.count("vocab_size"),
        # Qwen's recipe for long contexts adds yarn and leaves max_position_embeddings as it was.
        max_positions=max(positions, int(rope.trained * rope.factor)) if rope.kind == "yarn" else positions,
        tied=keys.flag("tie_word_embeddings"),
        norm_eps=keys.number("rms_norm_eps", 1e-6),
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=keys.flag("mlp_bias"),
        qk_norm=family == "qwen3",
        windows=_windows(keys, family, layers),
    )
    _refuse_unknown(keys)
    return architecture


def _family(keys: Keys) -> str:
    family, classes = keys.get("model_type"), keys.get("architectures")
    if isinstance(family, str) and family in CLASSES:
        if not classes or show(classes).lower() == show([CLASSES[family]]).lower():  # early ports: LLaMA
            return family
    elif family is None and not classes:
        raise invalid("names no model_type")
    raise refuse(
        "unsupported-architecture",
        f"The model has model_type {show(family)}"
        + (f" and architectures {show(classes)}." if classes else "."),
        f"Choose a causal language model of type {', '.join(CLASSES)}.",
        permanent=True,
    )


def _refuse_other_code(keys: Keys) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if keys.get(key) is not None:
            raise unsupported(f"has {key}", "Choose the unquantized checkpoint, and set precision per node.")
    if keys.get("auto_map"):
        raise unsupported("has auto_map: the model brings its own code, which is never run")
    for key, values in _NEUTRAL.items():
        keys.require(key, *values)


def _refuse_unknown(keys: Keys) -> None:
    unknown = [
        key
        for key in keys.unread()
        if key not in _HARMLESS and not key.startswith("_") and not key.endswith("_token_id")
    ]
    if unknown:
        raise unsupported(
            f"sets {', '.join(unknown)}, which may change the result and is not handled",
            "Choose another model; or, if that is only a note, remove it from a copy in a local folder.",
        )


def _windows(keys: Keys, family: str, layers: int) -> tuple[int | None, ...]:
    if family == "llama":
        window, first = None, layers
    elif family == "mistral":
        window, first = keys.count_or_null("sliding_window", 4096), 0
    else:
        keys.get("sliding_window")
        window = keys.count_or_null("sliding_window", 4096) if keys.flag("use_sliding_window") else None
        first = keys.count("max_window_layers", 28, least=0)
    kinds = keys.get("layer_types")
    if kinds is None:
        return tuple(window if index >= first else None for index in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise keys.wrong("layer_types", f"a list of {layers} names")
    for kind in kinds:
        if kind != "full_attention" and (kind != "sliding_attention" or window is None):
            raise unsupported(
                f"has {show(kind)} in layer_types; supported are full_attention and, "
                "with a sliding window in use, sliding_attention"
            )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
