"""A model's shape for the tuned family, from config.json. A model that it refuses may still be generic."""

from __future__ import annotations

import math
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, Iterable, Iterator, Mapping, Union

from ..base.findings import refuse
from .description import Description
from .embedding import Embedding
from .experts import GRANITE, MIXTRAL, QWEN, Experts
from .keys import ConfigKeys, invalid, show, unsupported
from .logical import ADAPTER_KEY, PLAIN, Storage, parse_storage
from .rope import Rope, parse_rope
from .sizes import UnitSizes

MAX_LAYERS = 4096
MAX_EXPERTS = 4096


@dataclass(frozen=True)
class _ModelType:
    """Its class in transformers, and what that assumes for the keys that config.json lacks."""

    name: str
    kv_heads: int | None
    positions: int
    norm_eps: float = 1e-6
    theta: float = 10000.0
    experts: Experts | None = None


_TYPES = {
    "llama": _ModelType("LlamaForCausalLM", None, 2048),
    "mistral": _ModelType("MistralForCausalLM", 8, 131072),
    "qwen2": _ModelType("Qwen2ForCausalLM", 32, 32768),
    "qwen3": _ModelType("Qwen3ForCausalLM", 32, 32768),
    "granite": _ModelType("GraniteForCausalLM", None, 2048),
    "granitemoe": _ModelType("GraniteMoeForCausalLM", None, 2048, experts=Experts(8, 2, True, GRANITE)),
    "mixtral": _ModelType("MixtralForCausalLM", 8, 131072, 1e-5, 1e6, Experts(8, 2, True, MIXTRAL)),
    "qwen3_moe": _ModelType("Qwen3MoeForCausalLM", 4, 32768, experts=Experts(128, 8, False, QWEN)),
}
CLASSES = {family: kind.name for family, kind in _TYPES.items()}
_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")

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
    output_router_logits router_aux_loss_coef router_jitter_noise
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
class LlamaArchitecture:
    """A model that the tuned family computes. A stored layout has a digest of these fields, in order.

    A new option is a field whose default leaves the layers as they were: see `options`.
    """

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
    experts: Experts | None = None  # then `intermediate` is the width of each
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # of the scores, in place of 1 / sqrt(head_dim)
    residual_multiplier: float = 1.0  # of what attention and the MLP add to the hidden states
    logits_scaling: float = 1.0  # which divides the logits
    storage: Storage = field(default=PLAIN, hash=False)  # its quantisation and its adapter
    sizes: tuple[UnitSizes, ...] = ()  # with either, from headers: each layer, the embedding and the head

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or 1 / math.sqrt(self.head_dim)

    def options(self) -> set[str]:
        """The fields that are not at a default, such as "rope.theta". Fused layers must know each."""
        return set(_options(self)) - {"storage", "sizes"}


def _options(record: Any, prefix: str = "") -> Iterator[str]:
    for one in fields(record):
        value = getattr(record, one.name)
        if is_dataclass(value):
            yield from _options(value, f"{prefix}{one.name}.")
        elif value != one.default:
            yield prefix + one.name


def without_defaults(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A `dict_factory` for `asdict`, by which an option that a model does not use changes no digest."""
    unused = [(one.name, one.default) for one in fields(LlamaArchitecture) if one.default is not MISSING]
    return dict(item for item in items if item not in unused)


# Any model that a pipeline runs. Each has family, layers, hidden, vocab, max_positions and storage.
Architecture = Union[LlamaArchitecture, Description]


def embedding_of(arch: Architecture) -> Embedding | None:
    """How it makes a vector, unless it is a model that writes."""
    return arch.embedding if isinstance(arch, Description) else None


def parse_architecture(config: Mapping[str, Any]) -> LlamaArchitecture:
    if not isinstance(config, Mapping):
        raise invalid("is not a JSON object")
    keys = ConfigKeys(config)
    family = _family(keys)
    kind = _TYPES[family]
    _refuse_other_code(keys)
    layers = keys.count("num_hidden_layers", most=MAX_LAYERS)
    hidden, heads = keys.count("hidden_size"), keys.count("num_attention_heads")
    kv_heads = keys.count_or_null("num_key_value_heads", kind.kv_heads) or heads
    head_dim = keys.count("head_dim", 128 if family == "qwen3" else hidden // heads)
    if heads % kv_heads:
        raise invalid(f"has {heads} attention heads, not a multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2:
        raise invalid(f"gives an odd head_dim ({head_dim})")
    if family in ("mistral", "mixtral", "qwen2"):
        keys.require("attention_bias", family == "qwen2")
    if family not in ("llama", "granite"):
        keys.require("mlp_bias", False)
    attention_bias = family != "qwen2" and keys.flag("attention_bias")
    positions = keys.count("max_position_embeddings", kind.positions)
    rope = parse_rope(keys, positions, kind.theta)
    architecture = LlamaArchitecture(
        family=family,
        layers=layers,
        hidden=hidden,
        intermediate=_qwen_expert_width(keys) if family == "qwen3_moe" else keys.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=keys.count("vocab_size"),
        # Qwen's recipe for long contexts adds yarn and leaves max_position_embeddings as it was.
        max_positions=max(positions, int(rope.trained * rope.factor)) if rope.kind == "yarn" else positions,
        tied=keys.flag("tie_word_embeddings"),
        norm_eps=keys.number("rms_norm_eps", kind.norm_eps),
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=keys.flag("mlp_bias"),
        qk_norm=family in ("qwen3", "qwen3_moe"),
        windows=_windows(keys, family, layers),
        storage=parse_storage(config),
        sizes=(),
        experts=kind.experts and _experts(keys, kind.experts),
        **{name: keys.number(name, 1.0) for name in _MULTIPLIERS if family in ("granite", "granitemoe")},
    )
    _refuse_unknown(keys)
    return architecture


def _experts(keys: ConfigKeys, usual: Experts) -> Experts:
    key = "num_local_experts"
    if usual.layout != GRANITE and keys.get("num_experts") is not None:  # the others take both names
        keys.require(key, keys.get("num_experts"))
        key = "num_experts"
    count = keys.count(key, usual.count, most=MAX_EXPERTS)
    per_token = keys.count("num_experts_per_tok", usual.per_token, most=count)
    return Experts(count, per_token, usual.normalized or keys.flag("norm_topk_prob"), usual.layout)


def _qwen_expert_width(keys: ConfigKeys) -> int:
    """Every layer must have experts, and no expert may be shared."""
    neutral = {"decoder_sparse_step": 1, "mlp_only_layers": [], "shared_expert_intermediate_size": 0}
    for key, value in {**neutral, "qkv_bias": False, "use_qk_norm": True}.items():
        keys.require(key, value)
    keys.get("intermediate_size")  # of the layers without experts
    return keys.count("moe_intermediate_size", 768)


def _family(keys: ConfigKeys) -> str:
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


def _refuse_other_code(keys: ConfigKeys) -> None:
    for key in ("quantization_config", ADAPTER_KEY):  # parse_storage reads them
        keys.get(key)
    for key in ("quantization", "compression_config"):
        if keys.get(key) is not None:
            raise unsupported(f"has {key}", "Choose the unquantized checkpoint, and set precision per node.")
    if keys.get("auto_map"):
        raise unsupported("has auto_map: the model brings its own code, which is never run")
    for key, values in _NEUTRAL.items():
        keys.require(key, *values)


def _refuse_unknown(keys: ConfigKeys) -> None:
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


def _windows(keys: ConfigKeys, family: str, layers: int) -> tuple[int | None, ...]:
    if family in ("llama", "granite", "granitemoe"):
        window, first = None, layers
    elif family in ("mistral", "mixtral"):
        window, first = keys.count_or_null("sliding_window", 4096 if family == "mistral" else None), 0
    else:
        keys.get("sliding_window")
        window = keys.count_or_null("sliding_window", 4096) if keys.flag("use_sliding_window") else None
        first = keys.count("max_window_layers", 28, least=0)
    if _TYPES[family].experts:  # transformers gives all their layers one mask
        keys.require("layer_types", ["sliding_attention" if window else "full_attention"] * layers)
        first = 0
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
