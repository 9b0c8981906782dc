"""Gets a model's units onto the control node: from whole files, or one by one through a bounded cache."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...module_utils.files import free_bytes, size_of, write_json
from ...module_utils.findings import gb, refuse
from ...module_utils.layout import FORMAT, read_stored
from ..config import Cluster
from ..control import cache_folder, run_folder
from ..parcel import Parcel, Span
from ..progress import Say
from .folder import open_folder
from .hub import Hub
from .model import Model
from .safetensors import header_for
from .stream import Stream

HEADROOM = 200_000_000  # left free on the control node's disk
MAX_SLOTS = 8


@dataclass(frozen=True)
class Source:
    model: Model
    hub: Hub | None
    cache: Path
    cache_limit: float | None

    @classmethod
    def open(cls, cluster: Cluster, say: Say, commit: str | None = None, *, check: bool = False) -> Source:
        """With `check` the cache is only read."""
        assert cluster.pipeline
        name, cache, limit = cluster.pipeline.model, cache_folder(cluster), cluster.supply.cache_gb
        scratch = run_folder() / "cache" if check else None
        if Path(name).is_absolute():
            return cls(open_folder(Path(name), cache, say, scratch), None, cache, None)
        hub = Hub(name, cache, cluster.stall_timeout)
        return cls(
            hub.open(cluster.pipeline.revision, commit, scratch),
            hub,
            cache,
            None if limit is None else limit * 1e9,
        )

    def absent_files(self, units: Collection[str]) -> list[str]:
        return [file for file in self.model.files_of(units) if not self.model.is_here(file)]

    def slots_for(self, units: Collection[str], *, reserved: int = 0) -> int:
        """0 where the whole files fit on this machine, else how many units may be here at once."""
        absent = self.absent_files(units)
        if not absent:
            return 0
        assert self.hub
        self.hub.check_access(self.model, absent[0])
        folder = self.model.folder
        room: float = free_bytes(folder) - HEADROOM - reserved
        if self.cache_limit is not None:
            room = min(room, self.cache_limit - sum(map(size_of, folder.glob("*.safetensors*"))))
        if sum(self.model.files[file].size - size_of(folder / f"{file}.part") for file in absent) <= room:
            return 0
        largest = max(map(self.model.unit_size, units))
        if largest > room:
            cause = (
                f"The control node has {gb(max(room, 0))} for {folder}; the largest unit takes {gb(largest)}."
            )
            raise refuse(
                "disk-full", cause, "Free some space there, raise deploy.cache_gb, or move FLODL_HOME."
            )
        return min(MAX_SLOTS, int(room // largest))

    def download(self, units: Collection[str], say: Say) -> None:
        if self.hub:
            self.hub.download(self.model, self.absent_files(units), say)

    def known_hash(self, unit: str) -> str | None:
        return (read_stored(self._hash_file(unit)) or {}).get("sha256")

    @contextlib.contextmanager
    def unit(self, unit: str, slots: int, deliveries: Collection[str] = ()) -> Iterator[Parcel]:
        """The unit as one safetensors file, readable for the length of the block.

        `deliveries` names each unit of this deploy once for each node that is to be sent it.
        """
        tensors = self.model.units[unit]
        header = header_for(tensors)
        if not self.absent_files([unit]):
            spans = [Span(self.model.folder / at.file, at.start, at.stop) for at in tensors.values()]
            yield self._parcel(unit, [header, *spans])
            return
        assert self.hub
        with Stream.of(self.model, slots, deliveries).slot(unit) as file:
            if not file.exists():
                with file.with_suffix(".part").open("wb") as part:
                    part.write(header)
                    for span in _merged([Span(Path(at.file), at.start, at.stop) for at in tensors.values()]):
                        part.writelines(
                            self.hub.read(str(self.model.commit), span.path.name, span.start, span.stop)
                        )
                file.with_suffix(".part").rename(file)
            yield self._parcel(unit, [Span.whole(file)])

    def _parcel(self, unit: str, parts: list[bytes | Span]) -> Parcel:
        """With the hash that the unit first had, so that a cache that has rotted since is noticed."""
        parcel = Parcel.of(unit, parts, self.known_hash(unit))
        if self.known_hash(unit) is None:
            write_json(self._hash_file(unit), {"format": FORMAT, "sha256": parcel.sha256})
        return parcel

    def _hash_file(self, unit: str) -> Path:
        return self.cache / "units" / self.model.signature / f"{unit}.json"


def _merged(spans: list[Span]) -> list[Span]:
    """Neighbours joined, so that a layer is one request."""
    merged = spans[:1]
    for span in spans[1:]:
        if (span.path, span.start) == (merged[-1].path, merged[-1].stop):
            merged[-1] = Span(span.path, merged[-1].start, span.stop)
        else:
            merged.append(span)
    return merged
