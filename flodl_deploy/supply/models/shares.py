"""Tells a host how to download its share of a model from the hub, and which of it can be checked.

The hub publishes hashes of whole files only. A host that takes nearly all of a file reads the rest too, and
checks it. Its part of any other file is checked only if it is told to read whole files, or if the control
node knows the unit's hash from a download of its own.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from flodl_modules.module_utils.base.files import canonical
from flodl_modules.module_utils.base.findings import WARNING, Finding, gb
from flodl_modules.module_utils.install.weights import RAW_BATCH

from ...config.model import WHOLE_FILES, Supply
from ..upload import Span, Upload
from .hub_client import without_login
from .model import Piece, Tensor, header_for, joined
from .source import Source

NEARLY_ALL = 0.95


class Batch(NamedTuple):
    units: list[str]  # to download
    files: list[str]  # to check then
    ready: list[str]  # the units that wait for no further check then


def is_direct(source: Source, supply: Supply) -> bool:
    """Whether hosts download this model themselves."""
    return supply.hosts_download and any(source.origin(file).hub for file in source.model.files)


@dataclass(frozen=True)
class Share:
    """The units of one model that a node lacks."""

    source: Source
    units: Sequence[str]
    supply: Supply

    @cached_property
    def _known(self) -> dict[str, str]:
        return self.source.known_hashes()

    @cached_property
    def _parts(self) -> dict[str, dict[Tensor, str]]:
        """For each of the hub's files, its tensors in this share, each with a unit that holds it."""
        parts: dict[str, dict[Tensor, str]] = {}
        for unit in self.units:
            for tensor in self.source.model.units[unit].values():
                if self.source.origin(tensor.file).hub:
                    parts.setdefault(tensor.file, {})[tensor] = unit
        return parts

    @cached_property
    def _checked(self) -> dict[str, set[str]]:
        """The files that the host hashes whole, each with the units that hold parts of it."""
        least = 0 if self.supply.weights_from == WHOLE_FILES else NEARLY_ALL
        return {
            file: set(held.values())
            for file, held in self._parts.items()
            if _size(held) >= least * self.source.model.files[file].size
            and not self._known.keys() >= set(held.values())
        }

    def warning(self, host: str) -> Finding | None:
        """Says how much of the share no hash covers."""
        unchecked = {
            file: size
            for file, held in self._parts.items()
            if file not in self._checked
            and (size := _size(tensor for tensor, unit in held.items() if unit not in self._known))
        }
        if not unchecked:
            return None
        more = sum(self.source.model.files[file].size - _size(self._parts[file]) for file in unchecked)
        cause = (
            f"{host} downloads {gb(sum(unchecked.values()))} of {self.source.model.name} that no hash "
            "covers: it takes only parts of those files, and the hub has hashes of whole ones."
        )
        fix = f"To check them too, set deploy.weights_from: {WHOLE_FILES}. It then reads {gb(more)} more."
        return Finding("weights-unchecked", cause, fix, WARNING).on(host)

    def batches(self) -> Iterator[Batch]:
        """The units in batches, so that small ones share a round trip."""
        size, left, waiting, due = self.source.model.unit_size, list(self.units), [], dict(self._checked)
        while left:
            units = [left.pop(0)]
            while left and sum(map(size, [*units, left[0]])) <= RAW_BATCH:
                units.append(left.pop(0))
            files = [file for file, holders in due.items() if holders.isdisjoint(left)]
            due = {file: holders for file, holders in due.items() if file not in files}
            waiting += units
            ready = [unit for unit in waiting if not any(unit in holders for holders in due.values())]
            waiting = [unit for unit in waiting if unit not in ready]
            yield Batch(units, files, ready)

    def most_unpacked(self) -> int:
        """The most bytes that lie on the host's disk before they are packed."""
        held = most = 0
        for batch in self.batches():
            held += sum(map(self.source.model.unit_size, batch.units))
            most = max(most, held)
            held -= sum(map(self.source.model.unit_size, batch.ready))
        return most

    def key(self, unit: str) -> str:
        """The name under which a unit grows on the host. A later run resumes only the same content."""
        model = self.source.model
        places = [[name, at.file, at.start] for name, at in model.units[unit].items()]
        return hashlib.sha256(canonical([model.signature, places]).encode()).hexdigest() + ".hub"

    def order(self, batch: Batch) -> tuple[dict[str, Any], list[Upload]]:
        """What the host's `Downloader` is given, and the files to send it first."""
        uploads = list(map(self._sent, batch.units))
        units = [
            {
                "key": self.key(unit),
                "name": f"{unit} of {self.source.model.name}",
                "sha256": self._known.get(unit),
                "pieces": joined(self._unit_pieces(unit, upload.sha256)),
            }
            for unit, upload in zip(batch.units, uploads, strict=True)
        ]
        files = [
            {
                "name": f"{file} of {self.source.model.name}",
                "sha256": self.source.model.files[file].sha256,
                "pieces": joined(self._file_pieces(file)),
            }
            for file in batch.files
        ]
        return {"units": units, "files": files, "ready": list(map(self.key, batch.ready))}, uploads

    def _sent(self, unit: str) -> Upload:
        """What the hub lacks of a unit: its header, and the tensors of an adapter in a folder."""
        model = self.source.model
        own = [at for at in model.units[unit].values() if at.file not in self._parts]
        spans = [Span(model.folder / at.file, at.start, at.stop) for at in own]
        return Upload.of(unit, [header_for(model.units[unit]), *spans])

    def _unit_pieces(self, unit: str, sent: str) -> Iterator[Piece]:
        tensors = self.source.model.units[unit]
        done = len(header_for(tensors))
        yield sent, 0, done
        for at in tensors.values():
            if at.file in self._parts:
                yield self._urls[at.file], at.start, at.stop
            else:
                yield sent, done, (done := done + at.stop - at.start)

    def _file_pieces(self, file: str) -> Iterator[Piece]:
        model, places = self.source.model, {}
        for unit in self._checked[file]:
            key, offset = self.key(unit), len(header_for(model.units[unit]))
            for at in model.units[unit].values():
                places[at] = key, offset, (offset := offset + at.stop - at.start)
        done = 0
        for at in sorted(self._parts[file], key=lambda at: (at.start, at.stop)):
            yield self._urls[file], done, at.start
            key, start, stop = places[at]
            yield key, start + max(0, done - at.start), stop
            done = max(done, at.stop)
        yield self._urls[file], done, model.files[file].size

    @cached_property
    def _urls(self) -> dict[str, str]:
        origins = {file: self.source.origin(file) for file in self._parts}
        return {
            file: without_login(one.hub.client.url(str(one.model.commit), file))
            for file, one in origins.items()
            if one.hub
        }

    def authorization(self) -> str | None:
        """The header that opens the share's files, if they need one."""
        origins = {self.source.origin(file).model.name: file for file in self._parts}
        found = ((self.source.origin(file), file) for file in origins.values())
        headers = (
            one.hub.client.authorization(str(one.model.commit), file) for one, file in found if one.hub
        )
        return next(filter(None, headers), None)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.stop - tensor.start for tensor in tensors)
