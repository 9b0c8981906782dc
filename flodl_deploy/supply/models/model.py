"""A model as the control node knows it: its small files and its safetensors headers."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import math
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture, LlamaArchitecture, parse_architecture
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.embedding import Embedding
from flodl_modules.module_utils.model.logical import PLAIN, Logical, logical_tensors, parse_storage
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.tensors import (
    EMBED,
    HEAD,
    ITEM_BYTES,
    check_tensors,
    draft_prefix,
    file_bytes,
    file_precision,
    file_stem,
    units,
    with_sizes,
)

from .embedding import EMBEDDING_FILES, read_embedding, read_json
from .gguf.files import listed, models_among

HEADER_LIMIT = 100_000_000  # the format's own
_MALFORMED = (struct.error, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_NOT_TUNED = ("unsupported-architecture", "unsupported-config", "tensor-unexpected")
CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
TOKENIZER = "tokenizer.json"
# What AutoTokenizer converts where a model has no tokenizer.json.
VOCABULARIES = (
    *("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("sentencepiece.model", "tekken.json"),
)
# The generation settings, and what AutoTokenizer reads of a model that has a tokenizer.json.
CONTROLLER_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.*.json",  # for one version of transformers, where the settings name it
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",  # a multimodal model's processor has it, and the tokenizer may have none
    "additional_chat_templates/default.jinja",  # the others there are used only by name
    *EMBEDDING_FILES,
)

Piece = tuple[str, int, int]  # a file or a URL, and a range of its bytes


@dataclass(frozen=True)
class Tensor:
    file: str
    start: int
    stop: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class WeightFile:
    size: int
    sha256: str


@dataclass(frozen=True)
class Model:
    name: str
    commit: str | None  # None for a folder
    folder: Path  # holds the small files, and the weight files that are on this machine
    files: Mapping[str, WeightFile]
    tensors: Mapping[str, Tensor]
    is_draft: bool = False
    description: Description | None = None  # for the generic family, once `describer` has found it

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_object(self.folder / CONFIG)

    @cached_property
    def logical(self) -> dict[str, Logical]:
        """The tensors that the model asks for, each made of one or more of the stored `tensors`."""
        return logical_tensors(self.tensors, parse_storage(self.config), is_whole=True)

    @cached_property
    def embedding(self) -> Embedding | None:
        return read_embedding(self.folder)

    @cached_property
    def tuned(self) -> LlamaArchitecture | None:
        """Its architecture, if the tuned family computes all that its config and its tensors ask for."""
        if self.embedding:
            return None
        found = {name: (tensor.dtype, tensor.shape) for name, tensor in self.logical.items()}
        if HEAD in found and EMBED not in found:  # of two tied tensors, a checkpoint may keep either
            return None
        with _unless_generic():
            arch = check_tensors(parse_architecture(self.config), found)
            return arch if arch.storage == PLAIN else with_sizes(arch, self.logical)
        return None

    @property
    def architecture(self) -> Architecture:
        found = self.description or self.tuned
        assert found, "the model is not described yet"
        return found

    @property
    def is_quantized(self) -> bool:
        return bool(self.architecture.storage.quantization)

    @cached_property
    def signature(self) -> str:
        """A digest of the weights alone, so that an edited config or tokenizer moves no layer.

        Where a description groups them into units, that counts too.
        """
        files = {name: file.sha256 for name, file in self.files.items()}
        if self.description:
            return digest([files, {name: unit.names for name, unit in self.description.units.items()}])
        return digest(files)

    @property
    def prefix(self) -> str:
        """How the names of its units start."""
        return draft_prefix(self.signature) if self.is_draft else ""

    @cached_property
    def units(self) -> dict[str, dict[str, Tensor]]:
        """Each unit's tensors, the widest type first so that all stay aligned."""

        def place(name: str) -> tuple[int, str, int]:
            tensor = self.tensors[name]
            return -ITEM_BYTES[tensor.dtype], tensor.file, tensor.start

        def stored(names: Iterable[str]) -> dict[str, Tensor]:
            parts = [part for name in names for part in self.logical[name].parts]
            return {part: self.tensors[part] for part in sorted(parts, key=place)}

        return {self.prefix + unit: stored(names) for unit, names in units(self.architecture).items()}

    def own(self, names: Iterable[str]) -> list[str]:
        """The units among these that are this model's."""
        return [unit for unit in names if unit in self.units]

    def unit_size(self, unit: str) -> int:
        tensors = self.units[unit]
        return len(header_for(tensors)) + sum(tensor.stop - tensor.start for tensor in tensors.values())

    def file_stem(self, unit: str, precision: Precision) -> str:
        """The name of a unit's file on a node of this precision."""
        return file_stem(unit, self.units[unit], file_precision(self.architecture, precision))

    def file_bytes(self, unit: str, precision: Precision) -> int:
        return file_bytes(self.units[unit], file_precision(self.architecture, precision))

    def files_of(self, names: Collection[str]) -> list[str]:
        """The weight files that hold these units."""
        return sorted({tensor.file for unit in names for tensor in self.units[unit].values()})

    def is_here(self, file: str) -> bool:
        """Whether the whole weight file is on this machine."""
        path = self.folder / file
        return path.is_file() and path.stat().st_size == self.files[file].size

    def controller_files(self) -> dict[str, Path]:
        patterns = _controller_patterns((self.folder / TOKENIZER).is_file())
        found = (file for pattern in patterns for file in sorted(self.folder.glob(pattern)))
        return {str(file.relative_to(self.folder)): file for file in found if file.is_file()}


@contextlib.contextmanager
def _unless_generic() -> Iterator[None]:
    """Drop the tuned family's refusal of a model that transformers may still run."""
    try:
        yield
    except Refusal as refusal:
        if not any(finding.code in _NOT_TUNED for finding in refusal.findings):
            raise


def weight_files(model: str, present: Collection[str], small_file: Callable[[str], Path]) -> list[str]:
    """The names of the weight files among a model's files. Refuses a model that we cannot run."""

    def require(name: str, fix: str) -> None:
        if name not in present:
            raise refuse("incomplete-model", f"{model} has no {name}.", fix, permanent=True)

    if ADAPTER_CONFIG in present and SINGLE not in present and INDEX not in present:
        require(ADAPTER, "Save the adapter again with peft. Pickled weights (.bin) are never loaded.")
        return [ADAPTER]
    if SINGLE not in present and INDEX not in present and (ggufs := models_among(present).values()):
        how = f"{model}/FILE" if Path(model).is_absolute() else f"{model}:Q4_K_M, or {model}:FILE"
        fix = f"Name one in pipeline.model, as {how}. It has {listed(ggufs)}."
        raise refuse("incomplete-model", f"{model} has its weights as GGUF files.", fix, permanent=True)
    require(CONFIG, "Name a model in the format of transformers, or a GGUF file. ONNX files are not read.")
    config = read_object(small_file(CONFIG))
    parse_storage(config)
    with _unless_generic():
        parse_architecture(config)
    if not any(name in present for name in VOCABULARIES):
        require(TOKENIZER, "Save the tokenizer again with transformers, which writes that file.")
    if SINGLE in present or INDEX not in present:
        require(SINGLE, "Convert the weights to safetensors. Pickled weights (.bin, .pt) are never loaded.")
        return [SINGLE]
    weight_map = read_object(small_file(INDEX)).get("weight_map")
    names = sorted({str(name) for name in weight_map.values()}) if isinstance(weight_map, dict) else []
    for name in names:
        require(
            name if "/" not in name else Path(name).name + " at its top level", f"{INDEX} lists it: fetch it."
        )
    return names


def _controller_patterns(has_tokenizer: bool) -> tuple[str, ...]:
    return CONTROLLER_FILES if has_tokenizer else (*CONTROLLER_FILES, *VOCABULARIES, "merges.txt")


def for_controller(names: Collection[str]) -> list[str]:
    """The files among these that the controller reads."""
    return [
        name
        for pattern in _controller_patterns(TOKENIZER in names)
        for name in sorted(fnmatch.filter(names, pattern))
        if name.count("/") == pattern.count("/")
    ]


def read_object(path: Path) -> dict[str, Any]:
    value: dict[str, Any] = read_json(path, dict)
    return value


def read_tensors(file: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, Tensor]:
    """Where each tensor lies in a file of `size` bytes, of which `read(start, stop)` gives a part."""
    try:
        (length,) = struct.unpack("<Q", read(0, min(8, size)))
        if length > min(HEADER_LIMIT, size - 8):
            raise ValueError("it has no safetensors header")
        header = json.loads(read(8, 8 + length))
        tensors = {}
        for name, entry in header.items():
            if name != "__metadata__":
                start, stop = (8 + length + int(offset) for offset in entry["data_offsets"])
                tensor = Tensor(file, start, stop, str(entry["dtype"]), tuple(map(int, entry["shape"])))
                if not 8 + length <= start <= stop <= size:
                    raise ValueError(f"it ends before {name} does")
                if tensor.dtype in ITEM_BYTES and stop - start != ITEM_BYTES[tensor.dtype] * math.prod(
                    tensor.shape
                ):
                    raise ValueError(f"the size of {name} does not match its shape")
                tensors[name] = tensor
    except _MALFORMED as error:
        raise damaged(file, str(error)) from None
    return tensors


def damaged(file: str, why: str) -> Refusal:
    fix = "Download it again. After a `git clone`, run `git lfs pull`."
    return refuse("damaged-checkpoint", f"{file} is damaged: {why}.", fix, permanent=True)


def header_for(tensors: Mapping[str, Tensor]) -> bytes:
    """The safetensors header of a file that holds these tensors in this order."""
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + tensor.stop - tensor.start
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Without the empty ones, and with adjacent ones joined, so that a layer is a request or two."""
    merged: list[Piece] = []
    for origin, start, stop in (piece for piece in pieces if piece[1] < piece[2]):
        if merged and merged[-1][::2] == (origin, start):
            start = merged.pop()[1]
        merged.append((origin, start, stop))
    return merged
