"""The tuned family's rotary position settings, read from config.json as transformers reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .keys import ConfigKeys, show, unsupported

ROPE_KINDS = ("default", "linear", "llama3", "yarn")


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
