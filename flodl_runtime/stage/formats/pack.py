"""Converts a checkpoint's tensors to a node's precision, a few rows at a time.

A stage does that as it loads them. A deploy runs `main` on the host, to write each unit's file as it arrives.

It uses numpy, so a running stage does not compete with a second torch for memory.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.isolate import as_refusal
from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.precision import Precision, parse_precision
from flodl_modules.module_utils.model.tensors import ITEM_BYTES, VERSION, narrowings, raw_bytes

from ..stored import METADATA_KEY, StoredTensor, index_tensors, packed_parts
from .codec import Floats, pack_rows, scale_of_tensor

_ELEMENTS = 1 << 15  # at once: the temporaries then stay in the processor's cache
_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def measure_scale(name: str, stored: StoredTensor, precision: Precision) -> float:
    """The tensor's scale. Where the format has one, this reads the whole matrix."""
    if not precision.tensor_scale:
        return 1.0
    return scale_of_tensor(precision, max(float(np.abs(rows).max()) for rows in _finite(name, stored)))


def narrowed(
    name: str, stored: StoredTensor, precision: Precision, scale: float
) -> Iterator[list[NDArray[Any]]]:
    """For each run of rows: its codes and any scales, or its numbers in the plain type."""
    if precision.element:
        for rows in _finite(name, stored):
            yield [part for part in pack_rows(precision, rows, scale) if part is not None]
    else:
        for rows in _rows(stored):
            with np.errstate(over="ignore"):
                plain = (
                    _bf16(rows) if precision.dtype == "bf16" else rows.astype(_TYPES[precision.dtype.upper()])
                )
            yield [plain]


def _bf16(rows: Floats) -> NDArray[np.uint16]:
    bits = rows.view(np.uint32)
    return np.where(np.isnan(rows), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _rows(stored: StoredTensor) -> Iterator[Floats]:
    columns, width = stored.shape[-1], ITEM_BYTES[stored.dtype]
    for block in stored.blocks(_ELEMENTS * width, columns * width):
        if stored.dtype == "BF16":
            numbers = np.left_shift(np.frombuffer(block, "<u2"), 16, dtype=np.uint32).view(np.float32)
        else:
            with np.errstate(over="ignore"):
                numbers = np.frombuffer(block, _TYPES[stored.dtype]).astype(np.float32, copy=False)
        yield numbers.reshape(-1, columns)


def _finite(name: str, stored: StoredTensor) -> Iterator[Floats]:
    for rows in _rows(stored):
        if not np.isfinite(rows).all():
            for _ in stored.blocks(_ELEMENTS):  # raises if the cause is damage to this copy
                pass
            raise not_finite(name)
        yield rows


def not_finite(name: str) -> Refusal:
    cause = f"The checkpoint's tensor {name} holds infinity or NaN, which cannot be packed."
    return refuse("weights-not-finite", cause, "Use an undamaged checkpoint.", permanent=True)


def pack_file(
    source: Path, target: Path, precision: Precision, pulse: Callable[[], None] = lambda: None
) -> None:
    """Write a checkpoint's tensors at a precision. `target` appears only once it is whole."""
    tensors = index_tensors([source])
    formats = narrowings(tensors, precision)
    scales = {name: measure_scale(name, tensors[name], held) for name, held in formats.items()}
    parts = {name: _parts(name, stored, formats.get(name), target) for name, stored in tensors.items()}
    notes = {
        name: {"storage": held.storage, "shape": tensors[name].shape, "scale": scales[name]}
        for name, held in formats.items()
    }
    header, offsets = _header({key: part for some in parts.values() for key, part in some.items()}, notes)
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(header)
            for name, stored in tensors.items():
                runs: Any = ([block] for block in stored.blocks(LOAD_BLOCK // 2))
                if name in formats:
                    runs = narrowed(name, stored, formats[name], scales[name])
                for pieces in runs:
                    for key, piece in zip(parts[name], pieces, strict=True):
                        stream.seek(len(header) + offsets[key])
                        offsets[key] += stream.write(piece)
                    pulse()
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _parts(name: str, stored: StoredTensor, held: Precision | None, path: Path) -> dict[str, StoredTensor]:
    """The tensors that stand for one of the checkpoint's."""
    if held is None:
        return {name: stored}
    layout = packed_parts(held, stored.shape) if held.element else {"": (held.dtype.upper(), stored.shape)}
    return {name + ending: StoredTensor(path, kind, shape, 0) for ending, (kind, shape) in layout.items()}


def _header(parts: Mapping[str, StoredTensor], notes: Mapping[str, Any]) -> tuple[bytes, dict[str, int]]:
    """The file's start, and where each tensor follows it: the widest types first, so that all are aligned."""
    entries: dict[str, Any] = {
        "__metadata__": {METADATA_KEY: json.dumps({"format": VERSION, "narrowed": notes})}
    }
    offsets, end = {}, 0
    for key, part in sorted(parts.items(), key=lambda item: -ITEM_BYTES[item[1].dtype]):
        offsets[key], end = end, end + raw_bytes(part)
        entries[key] = {"dtype": part.dtype, "shape": part.shape, "data_offsets": [offsets[key], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets


def main() -> None:
    """Arguments: a precision, then each source and its target. A failure ends with a refusal in JSON."""
    name, *paths = sys.argv[1:]
    beats = 0

    def pulse() -> None:
        nonlocal beats
        beats += 1
        if beats % 256 == 0:
            print(flush=True)

    try:
        precision = parse_precision(name)
        for source, target in zip(paths[::2], paths[1::2], strict=True):
            pack_file(Path(source), Path(target), precision, pulse)
    except Exception as error:
        sys.exit(json.dumps(as_refusal(error).to_json()))
