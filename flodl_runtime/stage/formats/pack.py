"""Writes a unit's file at a node's precision. A deploy runs this on the host as the units arrive."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.isolate import as_refusal
from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.precision import Precision, parse_precision
from flodl_modules.module_utils.model.storage import ITEM_BYTES, VERSION, narrowings, raw_bytes

from ..stored import METADATA_KEY, StoredTensor, index_tensors, packed_parts
from .narrowing import measure_scale, narrowed


def pack_file(
    source: Path, target: Path, precision: Precision, pulse: Callable[[], None] = lambda: None
) -> None:
    """`source` holds a checkpoint's tensors. `target` appears only once it is whole and on the disk."""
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
