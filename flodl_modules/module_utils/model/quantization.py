"""How a checkpoint's matrices are quantised, read from `quantization_config` in its config.json."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Mapping

from ..base.findings import Refusal
from .ggml import GGUF
from .keys import show, unsupported

METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "awq", "gptq", "compressed-tensors")
_FORMATS = (  # of compressed-tensors
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


@dataclass(frozen=True)
class Scheme:
    """The settings for some matrices. Their tensors' types and shapes tell the rest."""

    bits: int
    block: tuple[int, int] | None = None  # the rows and the columns that share a scale
    is_symmetric: bool = True
    has_act_order: bool = False  # whether a tensor lists each column's group
    has_global_scale: bool = False
    zero_bias: int = 0  # GPTQ's first format stores each zero less one
    targets: tuple[str, ...] = ()  # the modules' names or classes, or patterns that start with re:


@dataclass(frozen=True)
class Quantization:
    method: str
    schemes: tuple[Scheme, ...]

    def scheme_of(self, module: str) -> Scheme:
        """As in compressed-tensors, a name goes before a pattern, and a pattern before a class."""
        if len(self.schemes) == 1:
            return self.schemes[0]
        by_target = {target: scheme for scheme in self.schemes for target in scheme.targets}
        patterns = sorted(target for target in by_target if target.startswith("re:"))
        matches = (target for target in patterns if re.match(target[3:], module))
        target = module if module in by_target else next(matches, "Linear")
        return by_target.get(target, self.schemes[0])


def parse_quantization(config: Mapping[str, Any]) -> Quantization | None:
    """None for a plain checkpoint. Refuses a quantisation that we do not read."""
    values = config.get("quantization_config")
    if values is None and isinstance(config.get("text_config"), dict):
        values = config["text_config"].get("quantization_config")
    if values is None:
        return None
    settings = _Settings(values)
    if values == {"quant_method": GGUF}:  # each tensor names its own type
        return Quantization(GGUF, ())
    method = settings.choice("quant_method", None, *METHODS)
    if method == "compressed-tensors":
        return Quantization(method, _compressed_schemes(settings))
    if method == "mxfp4":
        scheme = Scheme(4, (1, 32))
    elif method == "awq":
        settings.choice("version", "gemm", "gemm")
        settings.choice("format", "gemm", "gemm")
        bits = settings.choice("bits", settings.values.get("w_bit", 4), 4)
        scheme = Scheme(bits, settings.group(128), is_symmetric=False)
    elif method == "gptq":
        scheme = _gptq_scheme(settings)
    else:
        scheme = Scheme(8, settings.block("weight_block_size") or (128, 128))
    return Quantization(method, (scheme,))


def _gptq_scheme(settings: _Settings) -> Scheme:
    layouts = ("gptq", "gptq_v2")
    layout = settings.choice("checkpoint_format", settings.choice("format", "gptq", *layouts), *layouts)
    settings.choice("pack_dtype", "int32", "int32")
    settings.require_unset("is_marlin_format", "rotation", "adapter")
    return Scheme(
        bits=settings.choice("bits", None, 2, 3, 4, 8),
        block=settings.group(128),
        is_symmetric=settings.choice("sym", True, True, False),
        has_act_order=settings.choice("desc_act", False, True, False),
        zero_bias=int(layout == "gptq"),
    )


def _compressed_schemes(settings: _Settings) -> tuple[Scheme, ...]:
    settings.require_unset("transform_config")
    settings.section("sparsity_config").choice("format", "dense", "dense")
    groups, schemes = settings.section("config_groups"), []
    for group in map(groups.section, groups.values):
        weights, targets = group.section("weights"), group.values.get("targets")
        if not weights.values:  # it quantises only activations
            continue
        settings.choice("format", None, *_FORMATS)
        group.choice("format", _FORMATS[0], *_FORMATS)
        kind, strategy = weights.choice("type", "int", "int", "float"), weights.values.get("strategy")
        weights.choice("strategy", "tensor", *_STRATEGIES)
        if not isinstance(targets, list) or not all(map(_is_target, targets)):
            raise group.wrong("targets", "a list of names and patterns")
        schemes.append(
            Scheme(
                bits=weights.choice("num_bits", 8, *(range(2, 9) if kind == "int" else (4, 8))),
                block=weights.block("block_structure") or weights.group(-1),
                is_symmetric=weights.choice("symmetric", True, True, *([False] * (kind == "int"))),
                has_act_order=weights.values.get("actorder") in ("group", "dynamic", True),
                has_global_scale=strategy == "tensor_group",
                targets=tuple(targets),
            )
        )
    return tuple(schemes) or (Scheme(8),)


def _is_target(target: Any) -> bool:
    try:
        return isinstance(target, str) and (not target.startswith("re:") or bool(re.compile(target[3:])))
    except (re.error, RecursionError, OverflowError):
        return False


class _Settings:
    """One object within quantization_config."""

    def __init__(self, values: Any, path: str = "quantization_config") -> None:
        if not isinstance(values, dict):
            raise _refusal(f"has {show(values)} for {path}, which must be a mapping")
        self.values, self._path = values, path

    def section(self, key: str) -> _Settings:
        return _Settings(self.values.get(key) or {}, f"{self._path}.{key}")

    def wrong(self, key: str, wanted: str) -> Refusal:
        found = f"has {show(self.values[key])} for" if key in self.values else "lacks"
        return _refusal(f"{found} {self._path}.{key}, where we read {wanted}")

    def choice(self, key: str, default: Any, *choices: Any) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        value = value.lower() if isinstance(value, str) else value
        if not any(value == one and type(value) is type(one) for one in choices):
            raise self.wrong(key, ", ".join(map(show, choices)))
        return value

    def require_unset(self, *keys: str) -> None:
        for key in filter(self.values.get, keys):
            raise self.wrong(key, "only checkpoints without it")

    def group(self, default: int) -> tuple[int, int] | None:
        size = default if self.values.get("group_size") is None else self.values["group_size"]
        if not (_is_count(size) or (size == -1 and isinstance(size, int))):
            raise self.wrong("group_size", "a number of columns, or -1")
        return (1, size) if size > 0 else None

    def block(self, key: str) -> tuple[int, int] | None:
        sizes = self.values.get(key)
        if sizes is None:
            return None
        if not isinstance(sizes, list) or len(sizes) != 2 or not all(map(_is_count, sizes)):
            raise self.wrong(key, "a number of rows and one of columns")
        return sizes[0], sizes[1]


def _refusal(cause: str) -> Refusal:
    fix = (
        "Choose the model's unquantised checkpoint and set precision per node, or one in FP8, MXFP4, AWQ, "
        "GPTQ, compressed-tensors or GGUF."
    )
    return unsupported(cause, fix)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
