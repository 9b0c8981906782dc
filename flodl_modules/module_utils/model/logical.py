"""Presents a checkpoint's stored tensors as those that its model asks for, from headers alone.

`qweight`, `scales` and `lora_A` become one `weight`. The control node and the stages both read a checkpoint
through `logical_tensors`, so no model family knows of quantisation or adapters.

The makers' libraries need torch, widen whole matrices to 16 bits on a CPU, or are no longer maintained. Tests
hold us to their code.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, Iterable, Mapping, NamedTuple

from ..base.findings import refuse
from .encodings import Encoding, Malformed, TensorInfo, find_encoding, require
from .ggml import GGUF, GgmlTensor, find_ggml
from .precision import Precision
from .quantization import Quantization, parse_quantization

ADAPTER_KEY = "flodl_adapter"  # the control node adds it to the base model's config
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
# Activations and the cache are not quantised here, so their scales go unused. Shapes come from headers.
_UNUSED = re.compile(
    r"(\.|_proj_)((input|output|[qkv])_(scale|zero_point)|(input_global|activation|prob|kv)_scale"
    r"|input_scale_ub|weight_shape)$"
)
_CODE_TYPES = ("U8", "I8", "I32", "F8_")
_LEFT_OVER = ("_zero_point", "_g_idx")  # older compressed-tensors writes these where they mean nothing


class Lora(NamedTuple):
    """What an adapter adds to the matrix `target`: `scale` times B times A."""

    target: str
    a: str  # the names of the adapter's tensors
    b: str
    scale: float
    is_transposed: bool  # the matrix is [inputs, outputs], as an embedding is
    magnitude: str | None  # with DoRA, the length that each row is then given

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.a, self.b, self.magnitude)))


class Storage(NamedTuple):
    """How the stored tensors differ from the model's own."""

    quantization: Quantization | None = None
    replaced: tuple[tuple[str, str], ...] = ()  # a tensor, and the stored one that an adapter uses for it
    loras: tuple[Lora, ...] = ()


PLAIN = Storage()


def parse_storage(config: Mapping[str, Any]) -> Storage:
    adapter = config.get(ADAPTER_KEY) or {"replaced": {}, "loras": []}
    try:
        replaced = tuple((str(name), str(source)) for name, source in adapter["replaced"].items())
        loras = tuple(Lora(*one) for one in adapter["loras"])
    except (LookupError, TypeError, AttributeError):
        cause = f"The model's config.json has {ADAPTER_KEY}, which only a deploy may write."
        raise refuse("invalid-config", cause, "Remove that key.", permanent=True) from None
    return Storage(parse_quantization(config), replaced, loras)


@dataclass(frozen=True)
class Logical:
    """One of the model's tensors. A quantised one has the type F32, in which its values are exact."""

    dtype: str
    shape: tuple[int, ...]
    source: str | Encoding | GgmlTensor  # a plain stored tensor's name, or how to make it from others
    lora: Lora | None = None
    rank: int = 0

    @property
    def encoding(self) -> Encoding | None:
        return self.source if isinstance(self.source, Encoding) else None

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the stored tensors that it is made of."""
        own = (self.source,) if isinstance(self.source, str) else self.source.parts
        return own + (self.lora.parts if self.lora else ())

    @property
    def bits(self) -> int:
        """Of a quantised matrix's codes. 0 for a plain tensor."""
        if isinstance(self.source, GgmlTensor):
            return self.source.bits
        return self.encoding.element.bits if self.encoding else 0

    @property
    def kept_bytes(self) -> int:
        """What a quantised matrix, if it is one, and an adapter's factors then take."""
        factors = 4 * (self.rank + 1) * sum(self.shape) if self.lora else 0
        return factors + (0 if isinstance(self.source, str) else self.source.nbytes)


def is_kept(bits: int, precision: Precision) -> bool:
    """Whether a stage holds a tensor as stored. Only fewer bits round quantised weights a second time."""
    if bits and precision.element:
        return precision.element.bits >= bits
    return bool(bits) or precision.keeps


def logical_tensors(
    stored: Mapping[str, TensorInfo], storage: Storage, *, is_whole: bool
) -> dict[str, Logical]:
    """A tensor with a missing or misshapen part is refused in a checkpoint that `is_whole`, else left out."""
    found = {name: Logical(one.dtype, one.shape, name) for name, one in stored.items()}
    faults: list[str] = []
    if storage.quantization and storage.quantization.method == GGUF:
        for one in filter(None, (find_ggml(name, info.shape) for name, info in stored.items())):
            _drop(found, one.parts)
            found[one.name] = Logical("F32" if one.bits else one.kind, one.shape, one)
    elif storage.quantization:
        _join_quantized(found, stored, storage.quantization, faults)
    sources = {name: found.get(source) for name, source in storage.replaced}
    for name, source in storage.replaced:
        if is_adapters(source):
            found.pop(source, None)
        found.pop(name, None)
    found.update({name: one for name, one in sources.items() if one})
    for lora in storage.loras:
        _drop(found, lora.parts)
        if base := found.pop(lora.target, None):
            try:
                found[lora.target] = replace(base, lora=lora, rank=_rank(lora, base, stored))
            except Malformed as error:
                faults.append(str(error))
    if faults and is_whole:
        more = f"; and {len(faults) - 3} more" if faults[3:] else ""
        cause = f"The checkpoint's tensors do not fit its config: {'; '.join(faults[:3])}{more}."
        fix = "Use a whole checkpoint with the config.json that it was saved with, and an adapter's own base."
        raise refuse("tensor-shape", cause, fix, permanent=True)
    if is_whole and storage.quantization and storage.quantization.method == "awq":
        _refuse_scaled_activations(found)
    return found


def _refuse_scaled_activations(names: Iterable[str]) -> None:
    """Where an MLP has no gate, AWQ divides its activation by a vector that no model's own code reads."""
    for name in (name for name in names if name.endswith(".scales")):
        cause = f"The checkpoint has {name}: AWQ has scaled an activation there, which is not handled."
        fix = "Choose the model's GPTQ checkpoint, or its unquantised one and set precision per node."
        raise refuse("tensor-unexpected", cause, fix, permanent=True)


def is_adapters(name: str) -> bool:
    """Whether a stored tensor is a PEFT adapter's."""
    return name.startswith("base_model.model.")


def has_parts(stored: Mapping[str, TensorInfo]) -> bool:
    """Whether some of these stored tensors mean something only together with others."""
    return any(is_adapters(name) or one.dtype.startswith(_CODE_TYPES) for name, one in stored.items())


def _join_quantized(
    found: dict[str, Logical], stored: Mapping[str, TensorInfo], quantization: Quantization, faults: list[str]
) -> None:
    for name in stored:
        try:
            matrix = find_encoding(name, stored, quantization)
        except Malformed as error:
            faults.append(str(error))
            continue
        if matrix:
            own, encoding = matrix
            *experts, rows, columns = encoding.shape
            shape = (*experts, columns, rows) if encoding.is_transposed else encoding.shape
            _drop(found, [*encoding.parts, *(own + end for end in _LEFT_OVER)])
            found[own] = Logical("F32", shape, encoding)
        elif _UNUSED.search(name):
            found.pop(name, None)


def _rank(lora: Lora, base: Logical, stored: Mapping[str, TensorInfo]) -> int:
    if len(base.shape) != 2 or base.dtype not in FLOAT_TYPES:
        raise Malformed(f"{lora.target} is no matrix, and has a LoRA")
    outputs, inputs = base.shape[::-1] if lora.is_transposed else base.shape
    rank = max((1, *stored[lora.a].shape[:1])) if lora.a in stored else 1
    require(stored, lora.a, FLOAT_TYPES, (rank, inputs))
    require(stored, lora.b, FLOAT_TYPES, (outputs, rank))
    if lora.magnitude:
        require(stored, lora.magnitude, FLOAT_TYPES, (outputs,))
    return rank


def _drop(found: dict[str, Logical], names: Iterable[str]) -> None:
    for name in names:
        found.pop(name, None)
