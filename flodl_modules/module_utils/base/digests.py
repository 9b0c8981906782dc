"""The SHA-256 of a weight file and of each tensor in it, from one read.

A stage checks each tensor as it loads it, so it need not read the parts of a file that it has no use for.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Iterable, Iterator, Mapping, NamedTuple, Tuple

from .files import BLOCK, _sha256

HEADER = "__metadata__"  # the header's name among a file's parts; the format keeps it from any tensor
MAX_HEADER = 100_000_000  # the format's own limit

Spans = Mapping[str, Tuple[int, int]]


class Digests(NamedTuple):
    sha256: str
    parts: dict[str, str]


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from iter(lambda: stream.read(BLOCK), b"")


class Splitter:
    """Cuts named spans out of a file as it is read, and hashes the whole of it in a second thread."""

    def __init__(self, spans: Spans) -> None:
        self._spans = sorted(((start, stop, name) for name, (start, stop) in spans.items()), reverse=True)
        self._whole = _sha256()

    @property
    def sha256(self) -> str:
        return str(self._whole.hexdigest())

    def pieces(self, blocks: Iterable[bytes]) -> Iterator[tuple[str, memoryview]]:
        from concurrent.futures import ThreadPoolExecutor  # which an idle agent should not pay for

        at = 0
        begun: list[tuple[int, int, str]] = []
        with ThreadPoolExecutor(1) as pool:
            for block in blocks:
                hashing, end = pool.submit(self._whole.update, block), at + len(block)
                while self._spans and self._spans[-1][0] < end:
                    begun.append(self._spans.pop())
                for start, stop, name in begun:
                    yield name, memoryview(block)[max(0, start - at) : stop - at]
                begun, at = [span for span in begun if span[1] > end], end
                hashing.result()


def digests_of(path: Path) -> Digests:
    """A file that is not in the safetensors format has no parts."""
    spans = _spans(path)
    splitter, hashers = Splitter(spans), {name: _sha256() for name in spans}
    for name, piece in splitter.pieces(read_blocks(path)):
        hashers[name].update(piece)
    return Digests(splitter.sha256, {name: hasher.hexdigest() for name, hasher in hashers.items()})


def _spans(path: Path) -> Spans:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        text = stream.read(length) if length <= MAX_HEADER else b""
    try:
        offsets = {name: at["data_offsets"] for name, at in json.loads(text).items() if name != HEADER}
        spans = {name: (8 + length + int(at[0]), 8 + length + int(at[1])) for name, at in offsets.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return {}
    return {HEADER: (0, 8 + length), **spans}
