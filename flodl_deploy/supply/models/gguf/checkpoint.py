"""Reads a GGUF model's headers, and makes of them what a checkpoint of transformers has."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.model.ggml import GGUF

from ..model import CONFIG, Model, Tensor, damaged, read_object
from .config import ROPE_TENSORS, Given, config_of, conversion_of
from .header import Header, Keys, read_header, unsupported
from .tensors import renamed
from .tokenizer import Vocabulary

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {key: key for key in ("top_k", "top_p", "min_p")}
_MOST_FACTORS = 4096


@dataclass(frozen=True)
class Checkpoint:
    small: dict[str, dict[str, Any]]  # config.json and the tokenizer's files
    tensors: dict[str, Tensor]

    def write(self, folder: Path) -> list[str]:
        """Write the small files, and return their names."""
        for name, content in self.small.items():
            write_atomically(folder / name, json.dumps(content, ensure_ascii=False).encode())
        return list(self.small)

    def is_that_of(self, model: Model) -> bool:
        small = {name: read_object(model.folder / name) for name in self.small}
        return (self.small, self.tensors) == (small, model.tensors)


def read_checkpoint(sizes: Mapping[str, int], read: Callable[[str, int, int], bytes]) -> Checkpoint:
    """`sizes` has the model's files in order, and `read(file, start, stop)` gives a part of one."""
    headers = {file: read_header(file, size, partial(read, file)) for file, size in sizes.items()}
    first, tensors = next(iter(headers)), _all_tensors(headers)
    values = headers[first].values
    general = Keys(first, values, "general.")
    name, conversion = conversion_of(general)
    vocabulary = Vocabulary(Keys(first, values, "tokenizer."), general.get("name", str, ""))
    if "token_embd.weight" not in tensors:
        raise unsupported(first, "has no embedding", "Name a file that holds a whole model.")
    factors = {}
    for key in tensors.keys() & ROPE_TENSORS:
        at = tensors.pop(key)
        if at.dtype != "F32" or at.stop - at.start > 4 * _MOST_FACTORS:
            raise damaged(at.file, f"its {key} is {at.dtype} {list(at.shape)}")
        factors[key] = np.frombuffer(read(at.file, at.start, at.stop), "<f4")
    given = Given(Keys(first, values, f"{name}."), tensors.keys(), factors)
    config = config_of(conversion, given, tensors["token_embd.weight"].shape[0])
    generation = vocabulary.generation()
    config |= {**generation, "pad_token_id": None, "quantization_config": {"quant_method": GGUF}}
    for key, own in _SAMPLING.items():
        if type(value := values.get(f"general.sampling.{key}", "")) in (int, float) and math.isfinite(value):
            generation[own] = round(value, 6)
    small = {
        CONFIG: config,
        "generation_config.json": generation,
        "tokenizer.json": vocabulary.tokenizer(),
        "tokenizer_config.json": vocabulary.settings(),
    }
    return Checkpoint(small, renamed(tensors, conversion, config))


def _all_tensors(headers: Mapping[str, Header]) -> dict[str, Tensor]:
    """Refuses files that are not all the parts of one model."""
    tensors = {name: at for header in headers.values() for name, at in header.tensors.items()}
    listed = sum(len(header.tensors) for header in headers.values())
    for number, (file, header) in enumerate(headers.items()):
        split = Keys(file, header.values, "split.")
        own, count = split.get("no", int, 0), split.get("count", int, 0) or 1
        if (own, count) != (number, len(headers)):
            fix = "Give all parts the names that they were published with, such as NAME-00001-of-00003.gguf."
            raise unsupported(file, f"is part {own + 1} of {count}, which its name does not say", fix)
        if not len(tensors) == listed == split.get("tensors.count", int, listed):
            raise damaged(file, "it and the other parts do not hold each tensor of one model once")
    return tensors
