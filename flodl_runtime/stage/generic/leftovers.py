"""Finds a checkpoint's weights that its model would run without, and so give another result.

Such a checkpoint has another config than its own, or needs code that transformers lacks. Its other unread
tensors are harmless: towers, further heads, layers that predict further tokens, and buffers of old versions.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.model.logical import FLOAT_TYPES, Logical

from .encoder import is_encoder
from .skeleton import Model
from .units import Checkpoint

_OLD_BUFFERS = re.compile(r"inv_freq|(cos|sin)_cached|masked_bias|_float_tensor|_extra_state")
_FURTHER_TOKENS = re.compile(r"mtp|nextn")  # in a config's keys


def dropped_weights(model: Model, stack: str, config: Mapping[str, Any], checkpoint: Checkpoint) -> list[str]:
    """The stored names of those in a layer, in the head, or beside the layers."""
    unplaced, prefix = checkpoint.unplaced, f"{model.base_model_prefix}."

    def bare(name: str) -> str:  # a checkpoint may lack the prefix, or have it where the model does not
        return name.removeprefix(prefix)

    in_layer = re.compile(rf"{re.escape(bare(stack))}\.(\d+)\.")
    parent = re.escape("".join(bare(stack).rpartition(".")[:2]))
    heads = [bare(name) for name, module in model.named_modules() if module is model.get_output_embeddings()]
    siblings = {bare(name) for name in unplaced.values() if name.startswith(prefix)}
    count, buffers = len(model.get_submodule(stack)), {bare(name) for name, _ in model.named_buffers()}
    predicts_further = any(map(_FURTHER_TOKENS.search, [*config, *(config.get("text_config") or ())]))

    def counts(name: str) -> bool:
        if layer := in_layer.match(name):
            return int(layer[1]) < count or not predicts_further
        if is_encoder(model):  # its checkpoint may have a pooler and any head
            return False
        is_sibling = name in siblings and re.fullmatch(rf"{parent}\w+\.(weight|bias)", name)
        return bool(is_sibling) or name.rpartition(".")[0] in heads

    ignored = [_OLD_BUFFERS, *map(re.compile, model._keys_to_ignore_on_load_unexpected or ())]
    return [
        stored
        for stored, name in unplaced.items()
        if counts(bare(name))
        and bare(name) not in buffers
        and not any(pattern.search(one) for pattern in ignored for one in (name, stored))
        and not _is_filler(stored, checkpoint.tensors)
    ]


def _is_filler(name: str, tensors: Mapping[str, Logical]) -> bool:
    """Whether it is a mask, an index, or the bias of zeros that AutoGPTQ gave every matrix."""
    tensor, matrix = tensors[name], tensors.get(name.removesuffix("bias") + "weight")
    is_gptq = bool(matrix and matrix.encoding and matrix.encoding.layout == "gptq")
    return (
        is_gptq or tensor.dtype not in FLOAT_TYPES or (len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1))
    )
