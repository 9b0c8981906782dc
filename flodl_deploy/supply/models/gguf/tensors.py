"""A GGUF file's tensors by the names that transformers' checkpoints have for them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from flodl_modules.module_utils.model.experts import QWEN
from flodl_modules.module_utils.model.ggml import GgmlTensor
from flodl_modules.module_utils.model.keys import show
from flodl_modules.module_utils.model.tensors import EMBED, HEAD, NORM, layer_prefix

from ..model import Tensor, damaged
from .config import Config, Conversion
from .header import unsupported

_OUTER = {"token_embd.weight": EMBED, "output_norm.weight": NORM, "output.weight": HEAD}
_MODULES = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": QWEN.router.removesuffix(".weight"),
    **{
        f"ffn_{name}_exps": own.removesuffix(".weight")
        for name, own in zip(("gate", "up", "down"), QWEN[1:], strict=True)
    },
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OWN_MODULES = {"gemma2": _GEMMA, "gemma3_text": _GEMMA, "phi3": {"ffn_up": "mlp.gate_up_proj"}}
_IN_LAYER = re.compile(r"blk\.([0-9]{1,6})\.(\w+)\.(weight|bias)")


def renamed(tensors: Mapping[str, Tensor], conversion: Conversion, config: Config) -> dict[str, Tensor]:
    """As `module_utils/model/ggml.py` says that they lie in a unit's file."""
    modules, found = _MODULES | _OWN_MODULES.get(conversion.model_type, {}), {}
    for name, tensor in tensors.items():
        inner = _IN_LAYER.fullmatch(name)
        if name not in _OUTER and not (inner and inner[2] in modules):
            raise unsupported(tensor.file, f"has the tensor {show(name)}, which is not handled")
        own = f"{layer_prefix(int(inner[1]))}{modules[inner[2]]}.{inner[3]}" if inner else _OUTER[name]
        paired = (
            config["head_dim"] if conversion.pairs_rows and inner and inner[2] in ("attn_q", "attn_k") else 0
        )
        is_raised = conversion.raises_norms and own.endswith("norm.weight")
        for part, at in _each_expert(own, tensor, config.get("num_local_experts")):
            one = GgmlTensor(part, at.dtype, at.shape, paired, is_raised)
            if one.bits and len(at.shape) != 2:
                raise unsupported(at.file, f"has {name} in {at.dtype}, though it is no matrix")
            stored, dtype, shape = one.stored
            found[stored] = replace(at, dtype=dtype, shape=shape)
    return found


def _each_expert(name: str, tensor: Tensor, count: int | None) -> Iterator[tuple[str, Tensor]]:
    """A stack of experts as one tensor for each. Any other tensor stays whole."""
    if "{}" not in name:
        yield name, tensor
        return
    if len(tensor.shape) != 3 or tensor.shape[0] != count:
        raise damaged(tensor.file, f"it has a stack of {list(tensor.shape)} for {count or 'no'} experts")
    size = (tensor.stop - tensor.start) // tensor.shape[0]
    for expert, start in enumerate(range(tensor.start, tensor.stop, size)):
        yield name.format(expert), replace(tensor, start=start, stop=start + size, shape=tensor.shape[1:])
