"""The tensors that a checkpoint must hold, their grouping into units, and each unit's file name and size."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Container, Mapping, Sequence

from ..base.findings import Finding, Refusal
from .architecture import Architecture, LlamaArchitecture
from .description import Description
from .encodings import TensorInfo
from .experts import LAYOUTS, ROUTERS
from .logical import FLOAT_TYPES, Logical, has_parts
from .precision import F32, Precision, as_matrix
from .sizes import sizes_of

EMBED = "model.embed_tokens.weight"
NORM = "model.norm.weight"
HEAD = "lm_head.weight"
_DERIVED = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")
VERSION = 1  # of the files that hold narrowed tensors
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **{"F16": 2, "BF16": 2, "F32": 4, "I32": 4, "I64": 8, "F64": 8},
}
_HEADER_BYTES, _ENTRY_BYTES = 8192, 512  # of a unit's header: at least, and for each tensor


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


def layer_shapes(arch: LlamaArchitecture) -> dict[str, tuple[int, ...]]:
    """One layer's tensors, without the layer's prefix."""
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (arch.hidden,),
        "post_attention_layernorm.weight": (arch.hidden,),
    }
    mlp = (
        ("mlp.gate_proj", arch.intermediate, arch.hidden, arch.mlp_bias),
        ("mlp.up_proj", arch.intermediate, arch.hidden, arch.mlp_bias),
        ("mlp.down_proj", arch.hidden, arch.intermediate, arch.mlp_bias),
    )
    for name, rows, columns, bias in (
        ("self_attn.q_proj", queries, arch.hidden, arch.qkv_bias),
        ("self_attn.k_proj", keys, arch.hidden, arch.qkv_bias),
        ("self_attn.v_proj", keys, arch.hidden, arch.qkv_bias),
        ("self_attn.o_proj", arch.hidden, queries, arch.output_bias),
        *(() if arch.experts else mlp),
    ):
        shapes[f"{name}.weight"] = (rows, columns)
        if bias:
            shapes[f"{name}.bias"] = (rows,)
    if arch.qk_norm:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (arch.head_dim,)
    if arch.experts:
        shapes.update(arch.experts.shapes(arch.hidden, arch.intermediate))
    return shapes


def units(arch: Architecture) -> dict[str, dict[str, tuple[int, ...]]]:
    """Unit name -> tensor name -> shape."""
    if isinstance(arch, Description):
        return arch.tensors
    shapes = layer_shapes(arch)
    found: dict[str, dict[str, tuple[int, ...]]] = {"embed": {EMBED: (arch.vocab, arch.hidden)}}
    for index in range(arch.layers):
        found[f"layer-{index}"] = {layer_prefix(index) + name: shape for name, shape in shapes.items()}
    found["norm"] = {NORM: (arch.hidden,)}
    if not arch.tied:
        found["head"] = {HEAD: (arch.vocab, arch.hidden)}
    return found


def stage_units(arch: Architecture, start: int, stop: int) -> list[str]:
    """The units that the stage with layers start:stop loads, each once."""
    if isinstance(arch, Description):
        return arch.stage_units(start, stop)
    names = ["embed"] if start == 0 else []
    names += [f"layer-{index}" for index in range(start, stop)]
    if stop == arch.layers:
        names += ["norm", "embed" if arch.tied else "head"]
    return list(dict.fromkeys(names))


def as_stored(arch: LlamaArchitecture, names: Container[str]) -> LlamaArchitecture:
    """The architecture, with the checkpoint's layout of experts, and untied if that has a head of its own.

    transformers uses a stored head that differs from the embedding whatever the config says. A header
    cannot tell whether it differs, and using it is right in both cases.
    """
    if arch.experts:
        prefixes = list(map(layer_prefix, range(arch.layers)))
        for layout in LAYOUTS:
            if any(prefix + layout.down.format(0) in names for prefix in prefixes):
                arch = dataclasses.replace(arch, experts=dataclasses.replace(arch.experts, layout=layout))
                break
    return dataclasses.replace(arch, tied=False) if HEAD in names else arch


def check_tensors(
    arch: LlamaArchitecture, found: Mapping[str, tuple[str, Sequence[int]]]
) -> LlamaArchitecture:
    """Refuse a checkpoint that is not this model. Plan with the RESULT, which is `as_stored`."""
    arch = as_stored(arch, found)
    wanted = {name: shape for unit in units(arch).values() for name, shape in unit.items()}
    is_gptq = arch.storage.quantization and arch.storage.quantization.method == "gptq"
    unused = (*_DERIVED, ".bias") if is_gptq else _DERIVED  # AutoGPTQ gave every matrix a bias of zeros
    extra = [name for name in found if name not in wanted and not name.endswith(unused)]
    _raise_any([*_mismatches(wanted, found), *_unknown(extra)])
    return arch


def with_sizes(arch: LlamaArchitecture, tensors: Mapping[str, Logical]) -> LlamaArchitecture:
    """The checked architecture of a quantised or adapted checkpoint, with what each unit takes."""
    shapes = units(arch)
    order = [*(f"layer-{index}" for index in range(arch.layers)), "embed", "embed" if arch.tied else "head"]
    sizes = tuple(sizes_of({name: tensors[name] for name in shapes[unit]}) for unit in order)
    return dataclasses.replace(arch, sizes=sizes)


def require_tensors(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[str, Sequence[int]]]
) -> None:
    """Refuse unless every wanted tensor is there, whatever else is."""
    _raise_any(_mismatches(wanted, found))


def refuse_unknown(names: list[str]) -> None:
    _raise_any(_unknown(names))


def _unknown(names: list[str]) -> list[Finding]:
    return _finding("tensor-unexpected", "has tensors that its model would not use", names)


def _mismatches(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[str, Sequence[int]]]
) -> list[Finding]:
    present = {name: found[name] for name in wanted if name in found}
    misshapen = [
        f"{name} is {list(shape)}, not {list(wanted[name])}"
        for name, (_, shape) in present.items()
        if tuple(shape) != wanted[name]
    ]
    packed = [f"{name} is {dtype}" for name, (dtype, _) in present.items() if dtype not in FLOAT_TYPES]
    return [
        *_finding("tensor-missing", "lacks tensors", [name for name in wanted if name not in found]),
        *_finding("tensor-shape", "has tensors of the wrong shape", misshapen),
        *_finding("tensor-type", f"has tensors that are not {', '.join(FLOAT_TYPES)}", packed),
    ]


def _finding(code: str, problem: str, items: list[str]) -> list[Finding]:
    more = f"; and {len(items) - 3} more" if len(items) > 3 else ""
    fix = "Use a whole checkpoint with the config.json that it was saved with."
    return [Finding(code, f"The checkpoint {problem}: {'; '.join(items[:3])}{more}.", fix)] if items else []


def _raise_any(findings: list[Finding]) -> None:
    if findings:
        raise Refusal(findings, permanent=True)


def precision_of(name: str, precision: Precision) -> Precision:
    if precision.element and name.endswith(ROUTERS):  # it is small, and an error in it picks other experts
        return F32
    return precision.tables if name in (EMBED, HEAD) else precision


def file_precision(arch: Architecture, precision: Precision) -> Precision:
    """What a node's files are narrowed to. A generic stage does that as it loads, by each tensor's use."""
    return F32 if isinstance(arch, Description) else precision


def raw_bytes(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape) * ITEM_BYTES[tensor.dtype]


def narrowings(tensors: Mapping[str, TensorInfo], precision: Precision) -> dict[str, Precision]:
    """The matrices that this precision makes smaller, and how each is then held.

    A unit with quantised matrices or an adapter's stays as it is. A stage converts it as it loads it.
    """
    if has_parts(tensors):
        return {}
    formats = {name: precision_of(name, precision) for name in tensors}
    return {
        name: formats[name]
        for name, tensor in tensors.items()
        if tensor.dtype in FLOAT_TYPES
        and as_matrix(tensor.shape)
        and formats[name].tensor_bytes(tensor.shape) < raw_bytes(tensor)
    }


def file_stem(unit: str, tensors: Mapping[str, TensorInfo], precision: Precision) -> str:
    """`layer-3` for the checkpoint's own tensors, else such as `layer-3.e2m1-e8m0.v1`."""
    held = min(narrowings(tensors, precision).values(), key=lambda one: one.bits, default=None)
    return f"{unit}.{held.storage}.v{VERSION}" if held else unit


def draft_prefix(signature: str) -> str:
    """How the names of a draft model's units start. A node keeps them among those of the main model."""
    return f"draft-{signature[:12]}-"


def is_draft(name: str) -> bool:
    """Whether a unit, or its file, is a draft model's."""
    return bool(re.match(r"draft-[0-9a-f]{12}-", name))


def file_bytes(tensors: Mapping[str, TensorInfo], precision: Precision) -> int:
    """At least the size of the unit's file."""
    held = narrowings(tensors, precision)
    return max(_HEADER_BYTES, _ENTRY_BYTES * len(tensors)) + sum(
        held[name].tensor_bytes(tensor.shape) if name in held else raw_bytes(tensor)
        for name, tensor in tensors.items()
    )
