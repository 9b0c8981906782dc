"""Hashes a model's units in the one read that checks its files, as the hub has hashes of whole files only."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import IO

from flodl_modules.module_utils.base.digests import Splitter
from flodl_modules.module_utils.base.files import BLOCK

from .model import Model, Tensor, header_for

IN_MEMORY = 16 * BLOCK


def hash_units(
    model: Model, files: Iterable[str], read: Callable[[str], Iterable[bytes]]
) -> tuple[dict[str, str], list[str]]:
    """The hashes of the units that lie wholly in these files, and the files whose own hash is wrong."""
    files = sorted(files)
    units = {
        unit: _UnitHasher(tensors)
        for unit, tensors in model.units.items()
        if set(model.files_of([unit])) <= set(files)
    }
    owners: dict[str, list[_UnitHasher]] = {}  # an adapter can give the embedding's numbers to the head too
    for unit, hasher in units.items():
        for name in model.units[unit]:
            owners.setdefault(name, []).append(hasher)
    wrong = []
    for file in files:
        here = {name: at for name in owners if (at := model.tensors[name]).file == file}
        splitter = Splitter({name: (at.start, at.stop) for name, at in here.items()})
        for name, piece in splitter.pieces(read(file)):
            for hasher in owners[name]:
                hasher.feed(name, piece)
        if splitter.sha256 != model.files[file].sha256:
            wrong.append(file)
    return {unit: hasher.finish() for unit, hasher in units.items()}, wrong


class _UnitHasher:
    """Hashes a unit from its tensors' pieces. A tensor that comes out of order waits in a temporary file."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._hasher = hashlib.sha256(header_for(tensors))
        self._left = {name: tensor.stop - tensor.start for name, tensor in tensors.items()}
        self._early: dict[str, IO[bytes]] = {}

    def feed(self, name: str, piece: memoryview) -> None:
        if name in self._early or name != next(iter(self._left)):
            if name not in self._early:
                self._early[name] = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
            self._early[name].write(piece)
        else:
            self._hasher.update(piece)
        self._left[name] -= len(piece)
        while self._left and not self._left[first := next(iter(self._left))]:
            del self._left[first]
            if first in self._early:
                with self._early.pop(first) as kept:
                    kept.seek(0)
                    while block := kept.read(BLOCK):
                        self._hasher.update(block)

    def finish(self) -> str:
        for kept in self._early.values():  # of a file that was cut short
            kept.close()
        return self._hasher.hexdigest()
