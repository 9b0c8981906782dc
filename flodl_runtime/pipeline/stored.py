"""What weight files hold, from their headers. Standard library only.

A file is a checkpoint's, or one of ours. Ours is a safetensors file too. Its metadata has the version of this
layout and, for each matrix that is narrower than the checkpoint's, how it is held, its shape and its scale.
A packed matrix NAME is the tensors NAME.codes and NAME.scales.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.precision import Precision, parse_precision
from flodl_modules.module_utils.model.storage import ITEM_BYTES, VERSION, precision_of, raw_bytes
from flodl_modules.module_utils.model.tensors import FLOAT_TYPES, as_stored, units

MAX_HEADER = 100_000_000  # the format's own limit
METADATA_KEY = "flodl"


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    storage: str | None = None  # None: as in the checkpoint
    parts: tuple[Stored, ...] = ()  # of a packed matrix: its codes, and its scales if it has any
    tensor_scale: float = 1.0

    def blocks(self, most: int, unit: int = 1) -> Iterator[memoryview]:
        """The bytes, at most `most` at a time in multiples of `unit`. Each block overwrites the last."""
        left = raw_bytes(self)
        block = memoryview(bytearray(min(left, max(unit, most - most % unit))))
        try:
            with self.path.open("rb") as stream:
                stream.seek(self.offset)
                while left:
                    part = block[:left]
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
        "Remove or replace the file, then run `fdl-deploy up`.",
    )


def packed_parts(precision: Precision, shape: tuple[int, ...]) -> dict[str, tuple[str, tuple[int, int]]]:
    """The type and shape of each tensor that a packed matrix is stored as, by the ending of its name."""
    codes, scales = precision.row_layout(shape[1])
    parts = {".codes": ("U8", (shape[0], codes))}
    if scales:
        parts[".scales"] = ("F16" if precision.scale == "f16" else "U8", (shape[0], scales))
    return parts


def index_tensors(paths: Iterable[Path], precision: str = "f32") -> dict[str, Stored]:
    """The tensors that can be loaded at a precision: the checkpoint's, and those narrowed to that one."""
    held = parse_precision(precision)
    found: dict[str, Stored] = {}
    for path in paths:
        try:
            tensors = _read_header(path, held)
        except OSError as error:
            raise damaged(path, error.strerror or str(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            raise damaged(path, "it is not a safetensors file") from None
        found.update({name: new for name, new in tensors.items() if new.storage or name not in found})
    return found


def readable_layers(arch: Architecture, files: Iterable[Path], precision: str) -> set[str]:
    """The units that these files can supply at this precision. Missing and damaged files supply none."""
    found: dict[str, Stored] = {}
    for file in files:
        try:
            found.update(index_tensors([file], precision))
        except Refusal:
            continue
    shapes = {name: stored.shape for name, stored in found.items() if stored.dtype in FLOAT_TYPES}
    return {
        unit for unit, wanted in units(as_stored(arch, found)).items() if wanted.items() <= shapes.items()
    }


def _read_header(path: Path, precision: Precision) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(MAX_HEADER, size):
            raise ValueError("the header's length is impossible")
        header = json.loads(stream.read(length))
    ours = (header.pop("__metadata__", None) or {}).get(METADATA_KEY)
    found = {}
    for name, entry in header.items():
        begin, end = map(int, entry["data_offsets"])
        stored = Stored(path, str(entry["dtype"]), tuple(map(int, entry["shape"])), 8 + length + begin)
        if begin < 0 or (stored.dtype in ITEM_BYTES and end - begin != raw_bytes(stored)):
            raise ValueError("a tensor's size is not its shape's")
        if 8 + length + end > size:
            raise damaged(path, "it is cut short")
        found[name] = stored
    if ours is not None:
        _join_narrowed(path, found, json.loads(ours), precision)
    return found


def _join_narrowed(path: Path, found: dict[str, Stored], ours: Mapping[str, Any], wanted: Precision) -> None:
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
            found[name] = Stored(path, "F32", shape, 0, held.storage, parts, float(entry["scale"]))
        else:
            raise ValueError("a packed matrix's parts do not match its shape")
