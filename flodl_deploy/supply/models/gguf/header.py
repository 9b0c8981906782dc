"""The header of one GGUF file, read by the gguf package from any source of bytes."""

from __future__ import annotations

import math
import struct
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.ggml import BLOCKS
from flodl_modules.module_utils.model.keys import show

from ..model import HEADER_LIMIT, Tensor, damaged

MOST_VALUES = 3_000_000  # in all of a header's arrays. Gemma 4, with 262,144 tokens, has 1.3 million.
MOST_ENTRIES = 100_000  # keys, and tensors
_FIRST_READ = 1 << 16
_MALFORMED = (struct.error, ValueError, LookupError, TypeError, OverflowError, RecursionError)

Read = Callable[[int, int], bytes]


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    tensors: dict[str, Tensor]  # by ggml's names, with its types, and shapes in torch's order


def unsupported(
    file: str, what: str, fix: str = "Use the model's safetensors checkpoint instead."
) -> Refusal:
    return refuse("unsupported-gguf", f"{file} {what}.", fix, permanent=True)


def read_header(file: str, size: int, read: Read) -> Header:
    """`read(start, stop)` gives a part of the file, which has `size` bytes."""
    start = read(0, min(size, _FIRST_READ))
    if start[:4] != b"GGUF":
        raise damaged(file, "it does not begin as a GGUF file does")
    try:
        version, *counts = struct.unpack_from("<IQQ", start, 4)
        if version not in (2, 3):
            what = "is big-endian" if version % 65536 == 0 else f"has version {version} of the GGUF format"
            raise unsupported(file, what, "Use a little-endian file of version 2 or 3.")
        if max(counts) > MOST_ENTRIES:
            raise ValueError(f"its header lists more than {MOST_ENTRIES} keys or tensors")
        reader = _Reader(start, size, read)
        values = {name: field.contents() for name, field in reader.fields.items()}
        tensors = {one.name: _tensor(file, size, one, int(reader.data_offset)) for one in reader.entries}
    except _MALFORMED as error:
        raise damaged(file, str(error)[:200]) from None
    if len(tensors) < len(reader.entries):
        raise damaged(file, "it has two tensors of one name")
    return Header(values, tensors)


def _tensor(file: str, size: int, entry: gguf.ReaderField, data: int) -> Tensor:
    sizes, (number,), (offset,) = (part.tolist() for part in entry.parts[3:])
    kind = next((one.name for one in gguf.GGMLQuantizationType if one == number), f"number {number}")
    if kind not in BLOCKS:
        what = f"holds {show(entry.name)} in ggml's type {kind}, which the gguf package cannot dequantise"
        raise unsupported(file, what, "Choose another quantisation of the model, such as Q4_K_M.")
    span, width = BLOCKS[kind]
    if not 0 < len(sizes) <= 4 or not all(sizes) or sizes[0] % span:
        raise ValueError(f"{show(entry.name)} has the shape {show(sizes)} in {kind}")
    stop = data + offset + math.prod(sizes) // span * width
    if stop > size:
        raise ValueError(f"it ends before {entry.name} does")
    return Tensor(file, data + offset, stop, kind, tuple(reversed(sizes)))


class _Reader(gguf.GGUFReader):
    """The package's reader maps a whole local file, and reads on past its end. This one does neither."""

    def __init__(self, start: bytes, size: int, read: Read) -> None:
        self._bytes, self._size, self._read, self._values = start, size, read, 0
        with tempfile.NamedTemporaryFile() as mapped:  # of which it reads nothing
            mapped.truncate(1)
            super().__init__(mapped.name)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        stop = offset + np.dtype(dtype).itemsize * int(count)
        if stop > len(self._bytes):
            if stop > self._size:
                raise ValueError("it ends before its header does")
            if stop > HEADER_LIMIT:
                raise ValueError(f"its header is longer than {HEADER_LIMIT} bytes")
            self._bytes += self._read(len(self._bytes), min(self._size, max(stop, 2 * len(self._bytes))))
        return np.frombuffer(self._bytes, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        kind = int(raw_type)
        if kind == gguf.GGUFValueType.ARRAY:
            if self._get(orig_offs, np.uint32)[0] == kind:
                raise ValueError("its header has an array of arrays")
            self._values += int(self._get(orig_offs + 4, np.uint64)[0])
            if self._values > MOST_VALUES:
                raise ValueError(f"its header has more than {MOST_VALUES} values")
        return super()._get_field_parts(orig_offs, kind)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.entries = fields


class Keys:
    """Typed access to the header's keys under one prefix, which records those that were read."""

    def __init__(self, file: str, values: dict[str, Any], prefix: str) -> None:
        self.file, self._prefix = file, prefix
        self._values = {
            key.removeprefix(prefix): one for key, one in values.items() if key.startswith(prefix)
        }
        self._read: set[str] = set()

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        """Without a default, the key must be there."""
        self._read.add(key)
        if key not in self._values:
            if default is ...:
                raise unsupported(self.file, f"lacks the key {self._prefix}{key}")
            return default
        value: Any = self._values[key]
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.unhandled(key)
        return value

    def count(self, key: str, default: Any = ...) -> int:
        if (value := int(self.get(key, int, default))) < 1:
            raise self.unhandled(key)
        return value

    def array(self, key: str, *kinds: type, length: int | None = None) -> list[Any]:
        values: list[Any] = self.get(key, list)
        if (values and type(values[0]) not in kinds) or length not in (None, len(values)):
            raise self.unhandled(key)
        return values

    def require(self, key: str, *handled: Any) -> None:
        """The key may be missing, or have one of these values."""
        self._read.add(key)
        if key in self._values and self._values[key] not in handled:
            raise self.unhandled(key)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def refuse_unread(self, neutral: Mapping[str, Any]) -> None:
        """They may change the result, unless they have their `neutral` value."""
        for key in sorted(self._values.keys() - self._read):
            if key not in neutral or self._values[key] != neutral[key]:
                raise self.unhandled(key)

    def unhandled(self, key: str) -> Refusal:
        what = f"sets {show(self._prefix + key)} to {show(self._values.get(key))}, which is not handled"
        return unsupported(self.file, what)
