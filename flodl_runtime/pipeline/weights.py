"""Reading a stage's tensors from safetensors files.

The safetensors library maps a file and converts whole tensors, so a stage would briefly hold its
largest tensor twice. Reading in blocks keeps the peak while loading to one block.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.module_utils.model.memory import LOAD_BLOCK
from flodl_modules.module_utils.model.tensors import require_tensors

MAX_HEADER = 100_000_000  # the format's own limit
_STORED = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


def _damaged(path: Path, why: str) -> Refusal:
    return refuse(
        "weights-unreadable",
        f"Cannot read weights from {path}: {why}.",
        "Remove or replace the file, then run `fdl-deploy up`.",
    )


def index_tensors(paths: Iterable[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for path in paths:
        try:
            found.update(_read_header(path))
        except OSError as error:
            raise _damaged(path, error.strerror or str(error)) from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            raise _damaged(path, "it is not a safetensors file") from None
    return found


def _read_header(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(MAX_HEADER, size):
            raise ValueError("the header's length is impossible")
        header = json.loads(stream.read(length))
    found = {}
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        begin, end = map(int, entry["data_offsets"])
        stored = Stored(path, str(entry["dtype"]), tuple(map(int, entry["shape"])), 8 + length + begin)
        kind = _STORED.get(stored.dtype)
        if begin < 0 or (kind and end - begin != math.prod(stored.shape) * kind.itemsize):
            raise ValueError("a tensor's size is not its shape's")
        if 8 + length + end > size:
            raise _damaged(path, "it is cut short")
        found[name] = stored
    return found


def load_tensors(
    found: Mapping[str, Stored],
    wanted: Mapping[str, tuple[int, ...]],
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
) -> dict[str, torch.Tensor]:
    require_tensors(wanted, {name: (stored.dtype, stored.shape) for name, stored in found.items()})
    done, total = 0, sum(map(math.prod, wanted.values())) * dtype.itemsize
    block = bytearray(LOAD_BLOCK)
    tensors = {}
    for name, shape in wanted.items():
        stored, kind = found[name], _STORED[found[name].dtype]
        tensors[name] = torch.empty(shape, dtype=dtype, device=device)
        try:
            with stored.path.open("rb") as stream:
                stream.seek(stored.offset)
                for part in tensors[name].view(-1).split(LOAD_BLOCK // kind.itemsize):
                    size = part.numel() * kind.itemsize
                    if stream.readinto(memoryview(block)[:size]) != size:
                        raise _damaged(stored.path, "it is cut short")
                    part.copy_(torch.frombuffer(block, dtype=kind, count=part.numel()))
                    done += part.nbytes
                    progress(done, total)
        except OSError as error:
            if error.filename and Path(error.filename) != stored.path:
                raise
            raise _damaged(stored.path, error.strerror or str(error)) from None
    return tensors
