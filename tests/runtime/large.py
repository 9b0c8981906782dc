"""A generated model whose weights, at a node's precision, are larger than any of three nodes' caps."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from flodl_deploy.supply.models.model import Tensor, header_for
from flodl_modules.module_utils.model.architecture import Architecture, parse_architecture
from flodl_modules.module_utils.model.memory import stage_footprint, weight_bytes
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import units

from .tiny import write_tokenizer

SHAPE = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
    "max_position_embeddings": 8192,
}
REQUESTS = 2


@dataclass(frozen=True)
class Large:
    config: dict
    arch: Architecture
    weights: int
    cap_gb: float  # the least that the estimate allows, to 10 MB

    @classmethod
    def smallest(cls, name, context):
        precision = parse_precision(name)
        for third in range(1, 1000):
            config = {**SHAPE, "num_hidden_layers": 3 * third}
            arch, limits = parse_architecture(config), {"context": context, "max_requests": REQUESTS}
            need = stage_footprint(arch, 2 * third, 3 * third, precision=precision, **limits).ram
            large = cls(
                config, arch, weight_bytes(arch, 0, arch.layers, precision), math.ceil(need / 1e7) / 100
            )
            if large.weights > large.cap_gb * 1e9:
                return large
        raise ValueError(f"at a context of {context}, the caches outgrow the weights")

    def write(self, folder) -> Path:
        """In bf16. Each matrix is cut from one run of random numbers, which is quicker than drawing it."""
        folder.mkdir(parents=True)
        shapes = {name: shape for unit in units(self.arch).values() for name, shape in unit.items()}
        most = max(map(math.prod, shapes.values())) + len(shapes)
        noise = torch.randn(most, generator=torch.Generator().manual_seed(0)) * 0.02
        noise, ones = (one.bfloat16().view(torch.int16).numpy() for one in (noise, torch.ones(most)))
        entries = {name: Tensor("", 0, 2 * math.prod(shape), "BF16", shape) for name, shape in shapes.items()}
        with (folder / "model.safetensors").open("wb") as stream:
            stream.write(header_for(entries))
            for start, shape in enumerate(shapes.values()):
                stream.write((noise if len(shape) == 2 else ones)[start : start + math.prod(shape)])
        (folder / "config.json").write_text(json.dumps({**self.config, "eos_token_id": None}))
        write_tokenizer(folder)
        return folder
