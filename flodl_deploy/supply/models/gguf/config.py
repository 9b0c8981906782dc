"""A GGUF header's settings as transformers' config. It undoes what llama.cpp's converter did.

transformers' own reading of a header drops the keys that it does not know, such as rope scaling. Here any
such key is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flodl_modules.module_utils.model.architecture import MAX_EXPERTS, MAX_LAYERS
from flodl_modules.module_utils.model.keys import show

from .header import Keys, unsupported

Config = dict[str, Any]
# Tensors that hold settings. Each divides the rotary frequencies.
LLAMA3, LONG, SHORT = ROPE_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class Given(NamedTuple):
    keys: Keys  # those under the architecture's name
    tensors: Collection[str]
    factors: dict[str, NDArray[np.float32]]  # those of ROPE_TENSORS that the file has. A use removes one.


class Conversion(NamedTuple):
    model_type: str
    complete: Callable[[Config, Given], Config]  # gives what the config has besides the usual keys
    pairs_rows: bool = False  # as `GgmlTensor` says of `paired` and `is_raised`
    raises_norms: bool = False


def _biases(config: Config, given: Given) -> Config:
    return {"attention_bias": True} if "blk.0.attn_q.bias" in given.tensors else {}


def _llama(config: Config, given: Given) -> Config:
    """Mistral and Mixtral are stored as this too, and Mistral's window is not."""
    if given.keys.get("expert_count", int, 0):
        return {"model_type": "mixtral", **_experts(given.keys)}
    return _biases(config, given) | ({"mlp_bias": True} if "blk.0.ffn_up.bias" in given.tensors else {})


def _experts(keys: Keys) -> Config:
    keys.require("expert_gating_func", 1)  # softmax
    if (count := keys.count("expert_count")) > MAX_EXPERTS:
        raise keys.unhandled("expert_count")
    return {"num_local_experts": count, "num_experts_per_tok": keys.count("expert_used_count")}


def _qwen3_moe(config: Config, given: Given) -> Config:
    width = given.keys.count("expert_feed_forward_length")
    given.keys.require("expert_shared_feed_forward_length", 0)
    return {**_experts(given.keys), "moe_intermediate_size": width, "norm_topk_prob": True}


def _granite(config: Config, given: Given) -> Config:
    keys = given.keys
    keys.require("rope.scaling.finetuned", True)  # for Granite, false turns rotation off
    keys.require("expert_shared_feed_forward_length", 0)
    found = {name: keys.get(key, float, 0.0) or 1.0 for name, key in _MULTIPLIERS.items()}
    found["attention_multiplier"] = keys.get("attention.scale", float, 0.0) or config["head_dim"] ** -0.5
    if keys.get("expert_count", int, 0):
        return {**found, **_biases(config, given), **_experts(keys), "model_type": "granitemoe"}
    return found | _llama(config, given)


def _gemma(config: Config, keys: Keys, largest: int, period: int) -> Config:
    """No header has the scale of attention, which differs in the 27B model, known by its number of layers."""
    layers = config["num_hidden_layers"]
    scalar = (
        config["hidden_size"] // config["num_attention_heads"] if layers == largest else config["head_dim"]
    )
    kinds = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]
    return {
        "query_pre_attn_scalar": scalar,
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": kinds,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, None) or None,
    }


def _gemma2(config: Config, given: Given) -> Config:
    cap = given.keys.get("attn_logit_softcapping", float)
    return _gemma(config, given.keys, 46, 2) | {"attn_logit_softcapping": cap}


def _gemma3(config: Config, given: Given) -> Config:
    near = {"rope_type": "default", "rope_theta": given.keys.get("rope.freq_base_swa", float, 10000.0)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": near}
    return _gemma(config, given.keys, 62, 6) | {"rope_parameters": ropes}


def _phi3(config: Config, given: Given) -> Config:
    keys, rope = given.keys, dict(config["rope_parameters"])
    rope["partial_rotary_factor"] = keys.count("rope.dimension_count") / config["head_dim"]
    if LONG in given.factors and SHORT in given.factors:
        rope["long_factor"], rope["short_factor"] = (given.factors.pop(one).tolist() for one in (LONG, SHORT))
        rope |= {
            "rope_type": "longrope",
            "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0),
        }
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length"),
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
    }


ARCHITECTURES = {
    "llama": Conversion("llama", _llama, pairs_rows=True),
    "qwen2": Conversion("qwen2", lambda config, given: {}),
    "qwen3": Conversion("qwen3", _biases),
    "qwen3moe": Conversion("qwen3_moe", _qwen3_moe),
    "granite": Conversion("granite", _granite, pairs_rows=True),
    "granitemoe": Conversion("granite", _granite, pairs_rows=True),
    "gemma2": Conversion("gemma2", _gemma2, raises_norms=True),
    "gemma3": Conversion("gemma3_text", _gemma3, raises_norms=True),
    "phi3": Conversion("phi3", _phi3),
}


def conversion_of(general: Keys) -> tuple[str, Conversion]:
    """The architecture's name, and how it was converted. `general` has the keys under `general.`."""
    name, kind = general.get("architecture", str), general.get("type", str, "model")
    if kind != "model":
        raise unsupported(general.file, f"has the type {show(kind)}", "Name the model's own GGUF file.")
    if name not in ARCHITECTURES:
        fix = f"Use the model's safetensors checkpoint, or a GGUF file of {', '.join(ARCHITECTURES)}."
        raise unsupported(
            general.file, f"has the architecture {show(name)}, which is not read from GGUF", fix
        )
    return name, ARCHITECTURES[name]


def config_of(conversion: Conversion, given: Given, vocab: int) -> Config:
    keys = given.keys
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden // heads)
    if (layers := keys.count("block_count")) > MAX_LAYERS:
        raise keys.unhandled("block_count")
    config = {
        "model_type": conversion.model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": vocab,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in given.tensors,
        "rope_parameters": _rope(given, head_dim),
    }
    config |= conversion.complete(config, given)
    neutral = {"attention.value_length": head_dim, "attention.causal": True}
    neutral |= {"expert_count": 0, "expert_used_count": 0}
    neutral |= {"rope.dimension_count": head_dim, "rope.scaling.attn_factor": 1}
    keys.ignore("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length")
    keys.refuse_unread(neutral)
    for name in given.factors:
        raise unsupported(keys.file, f"scales its rotary frequencies by {name} in a way that is not handled")
    return config


def _rope(given: Given, head_dim: int) -> Config:
    keys = given.keys
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, 10000.0)}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0)) or 1.0
    keys.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    if kind == "yarn":
        trained = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
        rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
        for name, type_ in (("beta_fast", float), ("beta_slow", float), ("truncate", bool)):
            if (value := keys.get(f"rope.scaling.yarn_{name}", type_, None)) is not None:
                rope[name] = value
        # The converter takes it from either of two keys that mean different things, and llama.cpp ignores it.
        keys.ignore("rope.scaling.yarn_attn_factor")
        keys.require("rope.scaling.yarn_ext_factor", 1)
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    elif LLAMA3 in given.factors and _is_llama3(given.factors[LLAMA3], rope["rope_theta"], head_dim):
        rope |= {"rope_type": "llama3", "factor": float(given.factors.pop(LLAMA3).max()), **_LLAMA3_BANDS}
    return rope


def _is_llama3(factors: NDArray[np.float32], theta: float, head_dim: int) -> bool:
    """Whether Llama 3's bands give these factors. The header has only the result."""
    if factors.shape != (head_dim // 2,) or not 1 <= factors.max() < math.inf or theta <= 1:
        return False
    low, high, trained = _LLAMA3_BANDS.values()
    turns = trained / (2 * math.pi) * theta ** (-np.arange(len(factors)) * 2 / head_dim)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return bool(np.allclose(factors, 1 / (kept + (1 - kept) / factors.max()), rtol=1e-4, atol=0))
