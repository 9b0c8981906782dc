"""Just enough of the safetensors format to cut tensors out of a checkpoint without loading them."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from flodl_modules.module_utils.base.findings import refuse

HEADER_LIMIT = 100_000_000  # the format's own
WIDTHS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class Tensor:
    file: str
    start: int
    stop: int
    dtype: str
    shape: tuple[int, ...]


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
                if tensor.dtype in WIDTHS and stop - start != WIDTHS[tensor.dtype] * math.prod(tensor.shape):
                    raise ValueError(f"the size of {name} does not match its shape")
                tensors[name] = tensor
    except (
        struct.error,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        fix = "Download it again. After a `git clone`, run `git lfs pull`."
        raise refuse("damaged-checkpoint", f"{file} is damaged: {error}.", fix, permanent=True) from None
    return tensors


def header_for(tensors: Mapping[str, Tensor]) -> bytes:
    """The start of a file in which these tensors follow in this order."""
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + tensor.stop - tensor.start
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
