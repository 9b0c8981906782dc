"""Refuses, from headers alone, weights that a Vulkan node could not hold."""

from __future__ import annotations

from collections.abc import Iterable

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model import vulkan
from flodl_modules.module_utils.model.logical import is_kept
from flodl_modules.module_utils.model.tensors import precision_of
from flodl_modules.module_utils.system.gpus.gpu import VULKAN

from ..config import Node
from ..supply.models.model import Model


def check_formats(model: Model, nodes: Iterable[Node]) -> None:
    """A matrix that a node keeps as stored must have one of ggml's types."""
    for node in (node for node in nodes if VULKAN in node.devices and node.role != "draining"):
        for name, tensor in model.logical.items():
            if not is_kept(tensor.bits, precision_of(name, node.number_format)):
                continue
            if tensor.lora:
                what, fix = "a matrix with an adapter beside it", "Merge the adapter into its base model"
            elif tensor.encoding and not (
                tensor.encoding.precision and vulkan.holds(tensor.encoding.precision)
            ):
                what, fix = "its quantisation", "Use a GGUF file of the model, or its unquantised checkpoint"
            else:
                continue
            cause = (
                f"Vulkan node {node.addr} cannot hold {name} of {model.name}: ggml has no type for {what}."
            )
            raise refuse("vulkan-unfit", cause, f"{fix}, or give the node another device.", permanent=True)
