"""Builds a model of transformers without its weights, and puts tensors in their places."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    initialization,
)

Model = Any  # a PreTrainedModel, whose attributes depend on its type
END = "last_states"  # the module that an embedding model has in place of a head

# These choose code that is not the model's own, or say how weights are stored, which the reader handles.
_IGNORED = (
    *("auto_map", "attn_implementation", "_attn_implementation", "_attn_implementation_internal"),
    *("experts_implementation", "_experts_implementation", "fusion_config", "quantization_config"),
    *("configuration_files", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("return_dict", "torchscript", "use_cache"),
)


def read_config(values: Mapping[str, Any]) -> Any:
    """config.json as transformers reads it."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_without_ignored(values)))
        return AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _without_ignored(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_ignored(one) for key, one in value.items() if key not in _IGNORED}


def build_encoder(config: Any) -> Model:
    """An embedding model. Its head changes nothing, and it has no pooler, whose result nobody reads."""
    config.get_text_config().use_cache = False
    model = _build(AutoModel, config)
    if hasattr(model, "pooler"):
        model.pooler = None
    model.add_module(END, nn.Identity())
    model.get_output_embeddings = lambda: getattr(model, END)
    return model


def build(config: Any, has_towers: bool) -> Model:
    return _build(AutoModelForImageTextToText if has_towers else AutoModelForCausalLM, config)


def _build(auto: Any, config: Any) -> Model:
    """The model in f32, on the meta device. Its experts loop over those that a token uses."""
    options = {"dtype": torch.float32, "experts_implementation": "eager", "trust_remote_code": False}
    original = AutoModel.from_config

    def tower(*args: Any, **kwargs: Any) -> Any:
        """An image tower may need a library that hosts lack, and text never passes through it."""
        try:
            return original(*args, **kwargs)
        except ImportError:
            return nn.Module()

    with (
        torch.device("meta"),
        initialization.meta_device_safe_creation_ops(),
        initialization.no_tie_weights(),
        mock.patch.object(AutoModel, "from_config", tower),
    ):
        return auto.from_config(config, **options).eval()


def place(model: Model, name: str, value: object) -> None:
    """Give a parameter or a buffer this value, which may be an object that only acts as a tensor."""
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    registry = module._parameters if key in module._parameters else module._buffers
    if isinstance(value, Tensor):
        registry[key] = value
    else:  # transformers learns a model's device and type from its first parameter
        registry[key] = placeholder(registry[key], value.device)  # type: ignore[attr-defined]
        vars(module)[key] = value


def placeholder(like: Tensor, device: torch.device, value: float = 0) -> Tensor:
    """A tensor of this shape and type that is one number throughout, and takes no memory."""
    return torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)


def compute_buffers(model: Model, device: torch.device, is_wanted: Callable[[str], bool]) -> None:
    """Have the model compute those buffers that no checkpoint holds, such as rotary frequencies.

    Call it while the parameters are still on the meta device.
    """
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if is_wanted(name):
            place(model, name, torch.zeros_like(buffer, device=device))
        else:
            buffer._is_hf_initialized = True
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()
