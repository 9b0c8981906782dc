"""What weight files hold, from their headers. Standard library only.

A file is a checkpoint's, or one of ours. Ours is a safetensors file too. Its metadata has the version of this
layout and, for each matrix that is narrower than the checkpoint's, how it is held, its shape and its scale.
A packed matrix NAME is the tensors NAME.codes and NAME.scales.

Our own reader converts a few MiB at a time and maps no file, which bounds the peak while loading.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.digests import HEADER, MAX_HEADER
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture, LlamaArchitecture
from flodl_modules.module_utils.model.logical import FLOAT_TYPES, PLAIN, Logical, Storage, logical_tensors
from flodl_modules.module_utils.model.precision import F32, Precision
from flodl_modules.module_utils.model.tensors import (
    ITEM_BYTES,
    VERSION,
    as_stored,
    file_precision,
    precision_of,
    raw_bytes,
    units,
)

METADATA_KEY = "flodl"
_HASHED_BLOCK = 1 << 19  # large enough to hand to a thread, small enough to stay in the cache

# Given a file, the name of a tensor and the SHA-256 of its bytes as read, raises unless they are right.
Check = Callable[[Path, str, str], None]


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file, and how it is held there."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    storage: str | None = None  # None: as in the checkpoint
    parts: tuple[StoredTensor, ...] = ()  # of a packed matrix: its codes, and its scales if it has any
    tensor_scale: float = 1.0
    check: Callable[[str], None] | None = field(default=None, compare=False)  # of its bytes' SHA-256
    logical: Logical | None = None  # of a quantised or adapted matrix, which lies in `sources`
    sources: Mapping[str, StoredTensor] = field(default_factory=dict, compare=False)

    def blocks(self, most: int, unit: int = 1) -> Iterator[memoryview]:
        """The bytes, at most `most` at a time in multiples of `unit`. A block is good until the next.

        The very bytes that are handed out are hashed. Damage is raised after the last block.
        """
        if self.check is None:
            yield from self._read(most, unit)
            return
        hasher = hashlib.sha256()
        if min(most, raw_bytes(self)) < 2 * _HASHED_BLOCK:
            for block in self._read(most, unit):
                hasher.update(block)
                yield block
        else:  # a second thread hashes one buffer while the other is filled and used
            with ThreadPoolExecutor(1) as pool:
                earlier = None
                for block in self._read(_HASHED_BLOCK, unit, buffers=2):
                    hashing = pool.submit(hasher.update, block)
                    yield block
                    if earlier:
                        earlier.result()
                    earlier = hashing
        self.check(hasher.hexdigest())

    def _read(self, most: int, unit: int, buffers: int = 1) -> Iterator[memoryview]:
        left = raw_bytes(self)
        size = min(left, max(unit, most - most % unit))
        blocks = itertools.cycle([memoryview(bytearray(size)) for _ in range(buffers)])
        try:
            with self.path.open("rb") as stream:
                stream.seek(self.offset)
                while left:
                    part = next(blocks)[:left]
                    if stream.readinto(part) != len(part):
                        raise damaged(self.path, "it is cut short")
                    left -= len(part)
                    yield part
        except OSError as error:
            raise damaged(self.path, error.strerror or str(error)) from None


def damaged(path: Path, why: str) -> Refusal:
    return refuse(
        "weights-unreadable",
        f"Cannot read weights from {path}: {why}.",
        "Run `fdl-deploy up`, which sends these weights again.",
    )


def packed_parts(precision: Precision, shape: tuple[int, ...]) -> dict[str, tuple[str, tuple[int, int]]]:
    """The type and shape of each tensor that a packed matrix is stored as, by the ending of its name."""
    rows, (codes, scales) = math.prod(shape[:-1]), precision.row_layout(shape[-1])
    parts = {".codes": ("U8", (rows, codes))}
    if scales:
        parts[".scales"] = ("F16" if precision.scale == "f16" else "U8", (rows, scales))
    return parts


def index_tensors(
    paths: Iterable[Path], precision: Precision = F32, check: Check | None = None, storage: Storage = PLAIN
) -> dict[str, StoredTensor]:
    """The tensors that can be loaded at a precision: the checkpoint's, and those narrowed to that one.

    With the model's `storage` they have the model's own names and shapes.
    """
    found: dict[str, StoredTensor] = {}
    for path in paths:
        try:
            tensors = _read_header(path, precision, check)
        except OSError as error:
            raise damaged(path, error.strerror or str(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            raise damaged(path, "it is not a safetensors file") from None
        for name, new in tensors.items():  # an adapter is added to the checkpoint's own numbers
            if name not in found or bool(new.storage) != bool(storage.loras):
                found[name] = new
    return _presented(found, storage)


def _presented(found: dict[str, StoredTensor], storage: Storage) -> dict[str, StoredTensor]:
    if storage == PLAIN:
        return found
    presented = {}
    for name, one in logical_tensors(found, storage, is_whole=False).items():
        first, sources = found[one.parts[0]], {part: found[part] for part in one.parts}
        joined = StoredTensor(first.path, one.dtype, one.shape, 0, logical=one, sources=sources)
        presented[name] = first if isinstance(one.source, str) and not one.lora else joined
    return presented


def readable_layers(
    arch: Architecture, files: Iterable[Path], precision: Precision, check: Check | None = None
) -> set[str]:
    """The units that these files can supply at this precision. Missing and damaged files supply none."""
    found: dict[str, StoredTensor] = {}
    precision = file_precision(arch, precision)
    for file in files:
        try:
            found.update(index_tensors([file], precision, check))
        except Refusal:
            continue
    found = _presented(found, arch.storage)
    if isinstance(arch, LlamaArchitecture):
        arch = as_stored(arch, found)
        found = {name: one for name, one in found.items() if one.dtype in FLOAT_TYPES}
    shapes = {name: stored.shape for name, stored in found.items()}
    return {unit for unit, wanted in units(arch).items() if wanted.items() <= shapes.items()}


def is_readable(file: Path, check: Check | None) -> bool:
    """Whether its header can be read, and no earlier load has found it damaged."""
    try:
        index_tensors([file], check=check)
    except Refusal:
        return False
    return True


def _read_header(path: Path, precision: Precision, check: Check | None) -> dict[str, StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        text = stream.read(length) if length <= min(MAX_HEADER, size) else b""
    if check:
        check(path, HEADER, hashlib.sha256(start + text).hexdigest())
    header = json.loads(text)
    ours = (header.pop("__metadata__", None) or {}).get(METADATA_KEY)
    found = {}
    for name, entry in header.items():
        begin, end = map(int, entry["data_offsets"])
        stored = StoredTensor(path, str(entry["dtype"]), tuple(map(int, entry["shape"])), 8 + length + begin)
        if begin < 0 or (stored.dtype in ITEM_BYTES and end - begin != raw_bytes(stored)):
            raise ValueError("a tensor's size is not its shape's")
        if 8 + length + end > size:
            raise damaged(path, "it is cut short")
        found[name] = replace(stored, check=functools.partial(check, path, name)) if check else stored
    if ours is not None:
        _join_narrowed(path, found, json.loads(ours), precision)
    return found


def _join_narrowed(
    path: Path, found: dict[str, StoredTensor], ours: Mapping[str, Any], wanted: Precision
) -> None:
    if ours["format"] != VERSION:
        raise damaged(path, f"it has format {str(ours['format'])[:20]}, and this release reads {VERSION}")
    for name, entry in ours["narrowed"].items():
        held, shape = precision_of(name, wanted), tuple(map(int, entry["shape"]))
        parts = tuple(found.pop(name + end) for end in ("", ".codes", ".scales") if name + end in found)
        if entry["storage"] != held.storage:
            continue
        if not held.element:
            found[name] = replace(parts[0], storage=held.storage)
        elif [(part.dtype, part.shape) for part in parts] == list(packed_parts(held, shape).values()):
            found[name] = StoredTensor(path, "F32", shape, 0, held.storage, parts, float(entry["scale"]))
        else:
            raise ValueError("a packed matrix's parts do not match its shape")
