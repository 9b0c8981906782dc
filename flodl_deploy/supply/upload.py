"""A file to send to a host, put together from bytes and from parts of other files."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from flodl_modules.module_utils.base.files import BLOCK
from flodl_modules.module_utils.base.findings import refuse


@dataclass(frozen=True)
class Span:
    """A range of a file, which is read only when it is sliced."""

    path: Path
    start: int
    stop: int

    @classmethod
    def whole(cls, path: Path) -> Span:
        return cls(path, 0, path.stat().st_size)

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(len(self))
        with self.path.open("rb") as stream:
            stream.seek(self.start + start)
            data = stream.read(stop - start)
        if len(data) < stop - start:
            raise refuse("source-changed", f"{self.path} shrank while it was sent.", "Run the deploy again.")
        return data


@dataclass(frozen=True)
class Upload:
    name: str
    parts: Sequence[bytes | Span] = field(repr=False)
    sha256: str

    @classmethod
    def of(cls, name: str, parts: Sequence[bytes | Span], sha256: str | None = None) -> Upload:
        upload = cls(name, parts, sha256 or "")
        if sha256:
            return upload
        hasher = hashlib.sha256()
        for offset in range(0, upload.size, 8 * BLOCK):
            hasher.update(upload.read(offset, 8 * BLOCK))
        return replace(upload, sha256=hasher.hexdigest())

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def read(self, offset: int, length: int) -> bytes:
        pieces = []
        for part in self.parts:
            if offset < len(part) and offset + length > 0:
                pieces.append(part[max(offset, 0) : offset + length])
            offset -= len(part)
        return b"".join(pieces)
