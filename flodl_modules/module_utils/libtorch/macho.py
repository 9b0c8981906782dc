"""Points libtorch's macOS libraries at the libomp that lies beside them. It needs none of Xcode's tools.

PyTorch's archives name libomp by its path on the machine that built them, which a host does not have.
"""

from __future__ import annotations

import hashlib
import mmap
import struct
from pathlib import Path
from typing import Iterator

LIBOMP = "libomp.dylib"
MAGIC = b"\xcf\xfa\xed\xfe"  # of a 64-bit file for one processor
HEADER_BYTES = 32
LC_CODE_SIGNATURE = 0x1D
# By load command: a library that is needed, one that is optional, and a library's own name.
NEW_NAMES = {0xC: f"@loader_path/{LIBOMP}", 0x80000018: f"@loader_path/{LIBOMP}", 0xD: f"@rpath/{LIBOMP}"}
CODE_DIRECTORY = 0xFADE0C02
AD_HOC = 0x2
HASHES = {1: "sha1", 2: "sha256", 3: "sha256", 4: "sha384"}


def relink_libomp(lib: Path) -> None:
    """Change the libraries in this folder in place. None of them may have been loaded yet."""
    for library in lib.glob("*.dylib") if (lib / LIBOMP).is_file() else ():
        if not library.is_symlink() and library.stat().st_size > HEADER_BYTES:
            with library.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as image:
                if image[:4] == MAGIC:
                    _relink(image)


def _relink(image: mmap.mmap) -> None:
    """A library that has more than an ad hoc signature stays as it is, since we could not sign it again."""
    directories = list(_code_directories(image))
    if not all(struct.unpack_from(">I", image, at + 12)[0] & AD_HOC for at in directories):
        return
    for kind, at, size in _load_commands(image):
        if kind in NEW_NAMES:
            start, end = at + struct.unpack_from("<I", image, at + 8)[0], at + size
            old, new = image[start:end].rstrip(b"\0"), NEW_NAMES[kind].encode()
            if old.startswith(b"/") and old.endswith(f"/{LIBOMP}".encode()) and len(new) < end - start:
                image[start:end] = new.ljust(end - start, b"\0")
                for directory in directories:
                    _hash_again(image, directory, end)


def _load_commands(image: mmap.mmap) -> Iterator[tuple[int, int, int]]:
    """Each one's kind, offset and size."""
    at = HEADER_BYTES
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, size = struct.unpack_from("<II", image, at)
        yield kind, at, size
        at += size


def _code_directories(image: mmap.mmap) -> Iterator[int]:
    """The offset of each list of page hashes in the file's signature."""
    for kind, at, _ in _load_commands(image):
        if kind == LC_CODE_SIGNATURE:
            (signature,) = struct.unpack_from("<I", image, at + 8)
            for index in range(struct.unpack_from(">I", image, signature + 8)[0]):
                blob = signature + struct.unpack_from(">I", image, signature + 16 + 8 * index)[0]
                if struct.unpack_from(">I", image, blob)[0] == CODE_DIRECTORY:
                    yield blob


def _hash_again(image: mmap.mmap, directory: int, end: int) -> None:
    """Renew the hashes of the pages before `end`. macOS kills a process that maps a wrong page."""
    hashes, limit, size, kind, page_bits = struct.unpack_from(">I12xIBBxB", image, directory + 16)
    page = 1 << page_bits
    for number, start in enumerate(range(0, end, page)):
        slot = directory + hashes + number * size
        content = image[start : min(start + page, limit)]
        image[slot : slot + size] = hashlib.new(HASHES[kind], content).digest()[:size]
