"""A model's shape, read from config.json as transformers reads it. What we cannot honour is refused."""

from __future__ import annotations

import json
import math
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, Iterable, Iterator, Mapping, Union

from ..base.findings import Refusal, refuse
from .description import Description
from .embedding import Embedding
from .experts import GRANITE, MIXTRAL, QWEN, Experts
from .logical import ADAPTER_KEY, PLAIN, Storage, parse_storage
from .sizes import UnitSizes

MAX_SIZE = 1 << 31
ROPE_KINDS = ("default", "linear", "llama3", "yarn")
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


def show(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else text[:77] + "..."


def unsupported(cause: str, fix: str = "Choose a model without that setting.") -> Refusal:
    return refuse("unsupported-config", f"The model's config.json {cause}.", fix, permanent=True)


def invalid(cause: str) -> Refusal:
    fix = "Correct config.json, or download the model again."
    return refuse("invalid-config", f"The model's config.json {cause}.", fix, permanent=True)


class ConfigKeys:
    """Typed access to an object of config.json, which records the keys that were read."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """The value as written: the default stands in for a missing key, but not for null."""
        self._read.add(key)
        return self._values.get(key, default)

    def unread(self) -> list[str]:
        return sorted(
            str(key) for key, value in self._values.items() if key not in self._read and value is not None
        )

    def wrong(self, key: str, wanted: str) -> Refusal:
        found = f"has {show(self._values[key])} for" if key in self._values else "lacks"
        return invalid(f"{found} {self._prefix}{key}, which must be {wanted}")

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = default if self.get(key) is None else self.get(key)
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most}")
        return value

    def count_or_null(self, key: str, default: int | None = None) -> int | None:
        return None if self.get(key, default) is None else self.count(key, default)

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = default if self.get(key) is None else self.get(key)
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not above < value < 1e30:
            raise self.wrong(key, f"a number above {above:g}")
        return float(value)

    def number_or_unset(self, key: str) -> float | None:
        """For the keys where transformers takes zero to mean unset."""
        return self.number(key) if self.get(key) else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value is not None and not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return bool(value)

    def require(self, key: str, *handled: Any) -> None:
        value = self.get(key)
        if value is not None and value not in handled:
            raise unsupported(
                f"sets {self._prefix}{key} to {show(value)}; only {show(handled[0])} is supported"
            )


@dataclass(frozen=True)
class Rope:
    """Frequencies that turn over `fast` times in `trained` positions stay; those under `slow` are
    divided by `factor`; llama3 and yarn differ in how they blend the rest."""

    kind: str
    theta: float
    factor: float = 1.0
    trained: int = 0
    slow: float = 0.0
    fast: float = 0.0
    truncate: bool = True
    amplitude: float = 1.0


def parse_rope(config: ConfigKeys, max_positions: int, default_theta: float) -> Rope:
    config.get("rope_parameters")
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    values = config.get(name) or {}
    if not isinstance(values, dict):
        raise config.wrong(name, "a mapping")
    keys = ConfigKeys(values, f"{name}.")
    for level in (config, keys):
        level.require("partial_rotary_factor", 1)
    kind = keys.get("rope_type", keys.get("type", "default"))
    if kind not in ROPE_KINDS:
        raise unsupported(f"asks for rope type {show(kind)} in {name}; supported are {', '.join(ROPE_KINDS)}")
    theta = keys.number("rope_theta", config.number("rope_theta", default_theta, above=1), above=1)
    trained = config.count(
        "original_max_position_embeddings", keys.count("original_max_position_embeddings", max_positions)
    )
    if kind == "default":
        keys.require("factor", 1)
        rope = Rope(kind, theta)
    elif kind == "linear":
        rope = Rope(kind, theta, keys.number("factor"))
    elif kind == "llama3":
        slow = keys.number("low_freq_factor")
        fast = keys.number("high_freq_factor", above=slow)
        rope = Rope(kind, theta, keys.number("factor"), trained, slow, fast)
    else:
        rope = _yarn(keys, theta, trained, max_positions)
    if keys.unread():
        raise unsupported(f"sets {', '.join(f'{name}.{key}' for key in keys.unread())}, which is not handled")
    return rope


def _yarn(keys: ConfigKeys, theta: float, trained: int, max_positions: int) -> Rope:
    factor = keys.number("factor", max_positions / trained)

    def gain(weight: float) -> float:
        return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))

    above, below = keys.number_or_unset("mscale"), keys.number_or_unset("mscale_all_dim")
    amplitude = keys.number("attention_factor", gain(above) / gain(below) if above and below else gain(1.0))
    slow, fast = keys.number_or_unset("beta_slow") or 1.0, keys.number_or_unset("beta_fast") or 32.0
    keys.get("finetuned")  # a note on training, which early yarn checkpoints carry
    keys.get("attn_factor")  # DeepSeek-R1-0528-Qwen3-8B has it, and transformers does not read it
    return Rope("yarn", theta, factor, trained, slow, fast, keys.flag("truncate", True), amplitude)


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
