"""Supplies a model's units (the embedding, a layer, the norm, the head) as files, each with its SHA-256.

A unit is cut from whole files on the control node, or streamed from the hub where those do not fit.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.digests import read_blocks
from flodl_modules.module_utils.base.files import free_bytes, locked, sha256_file, size_of, write_json
from flodl_modules.module_utils.base.findings import Refusal, gb, refuse
from flodl_modules.module_utils.base.layout import FORMAT, read_stored
from flodl_modules.module_utils.base.progress import Meter, Say
from flodl_modules.module_utils.install.weights import unit_of

from ...config import Cluster
from ...records import CACHE_LOCK_WAIT, cache_folder
from ..upload import Span, Upload
from .adapter import Adapter
from .describer import described
from .folder import damaged_in_folder, open_folder, read_part
from .gguf.files import is_gguf
from .gguf.local import names_a_file, open_file
from .hub import Hub, corrupt_download
from .model import ADAPTER, ADAPTER_CONFIG, Model, header_for, joined, read_tensors
from .stream import Stream
from .unit_hashes import hash_units

HEADROOM = 200_000_000  # left free on the control node's disk
MAX_SLOTS = 8


@contextlib.contextmanager
def _about(subject: str, **keys: str) -> Iterator[None]:
    """Have findings name another model than the pipeline's own. `keys` has the names of its settings."""
    try:
        yield
    except Refusal as refusal:
        findings = [replace(one, cause=f"{subject}: {one.cause}") for one in refusal.findings]
        for key, other in keys.items():
            findings = [replace(one, fix=one.fix.replace(f"pipeline.{key}", other)) for one in findings]
        raise Refusal(findings, permanent=refusal.permanent) from None


@contextlib.contextmanager
def as_draft() -> Iterator[None]:
    with _about("pipeline.draft_model", model="pipeline.draft_model"):
        yield


@dataclass(frozen=True)
class Source:
    """A model, and the hub that it comes from unless it is a folder."""

    model: Model
    hub: Hub | None
    cache: Path
    cache_limit: float | None
    base: Source | None = None  # these two supply the files of an adapter on its base model
    adapter: Source | None = None

    @classmethod
    def open(
        cls,
        cluster: Cluster,
        say: Say,
        commit: str | None = None,
        *,
        scratch: Path | None = None,
        deployed: Mapping[str, str] | None = None,
    ) -> Source:
        """Open the cluster's model. With `scratch` the cache is only read, and what it lacks goes there."""
        assert cluster.pipeline
        name, revision = cluster.pipeline.model, cluster.pipeline.revision
        source = cls._named(cluster, name, revision, say, commit, scratch, deployed)
        return replace(source, model=described(source.model, cluster, say, scratch))

    @classmethod
    def open_draft(
        cls, cluster: Cluster, say: Say, commit: str | None = None, *, scratch: Path | None = None
    ) -> Source | None:
        """The same for the draft model, if the file names one."""
        assert cluster.pipeline
        if not cluster.pipeline.draft_model:
            return None
        with as_draft():
            source = cls._named(cluster, cluster.pipeline.draft_model, None, say, commit, scratch, None)
            draft = replace(described(source.model, cluster, say, scratch), is_draft=True)
        return replace(source, model=draft)

    @classmethod
    def of_plan(cls, cluster: Cluster, say: Say, plan: Mapping[str, Any]) -> list[Source]:
        """The main model and any draft model, at the commits that one pipeline's plan names."""
        cluster = cluster.with_pipelines(*(one for one in cluster.pipelines if one.key == plan["key"]))
        main = cls.open(cluster, say, plan["model"]["commit"])
        draft = cls.open_draft(cluster, say, (plan.get("draft_model") or {}).get("commit"))
        return [main, draft] if draft else [main]

    @classmethod
    def _named(
        cls,
        cluster: Cluster,
        name: str,
        revision: str | None,
        say: Say,
        commit: str | None,
        scratch: Path | None,
        deployed: Mapping[str, str] | None,
    ) -> Source:
        """An adapter's `commit` is its own and its base model's, joined by a plus."""
        cache, limit = cache_folder(cluster), cluster.supply.cache_gb

        def single(
            name: str, revision: str | None, commit: str, deployed: Mapping[str, str] | None
        ) -> Source:
            if Path(name).is_absolute():
                opener = open_file if names_a_file(Path(name)) else open_folder
                return cls(opener(Path(name), cache, say, scratch), None, cache, None)
            hub = Hub(name, cache, cluster.stall_timeout, say)
            model = hub.open(revision, commit or None, scratch, deployed)
            return cls(model, hub, cache, None if limit is None else limit * 1e9)

        own_commit, _, base_commit = (commit or "").partition("+")
        own = single(name, revision, own_commit, deployed)
        if ADAPTER not in own.model.files:
            return own
        adapter = Adapter(own.model)
        base_name, base_revision = adapter.base(cluster.path.parent)
        keys = {"model": f"base_model_name_or_path in {ADAPTER_CONFIG}", "revision": "its revision"}
        with _about(f"The base of the adapter {own.model.name}", **keys):
            base = single(base_name, base_revision, base_commit, None)
        model = adapter.on(base.model, (scratch or cache) / "adapted")
        return cls(model, None, cache, base.cache_limit, base, own)

    def origin(self, file: str) -> Source:
        """The folder's or the hub's model that a weight file belongs to."""
        return (self.adapter if file == ADAPTER else self.base) or self

    def own_path(self, file: str) -> Path:
        """Where the user has a weight file of a model on the control node."""
        named = Path(self.model.name)
        return named.with_name(file) if names_a_file(named) else self.model.folder / file

    def absent_files(self, units: Collection[str]) -> list[str]:
        return [file for file in self.model.files_of(units) if not self.model.is_here(file)]

    def slots_for(self, units: Collection[str], *, reserved: int = 0) -> int:
        """0 where the whole files fit on this machine, else how many units may be here at once."""
        absent = self.absent_files(units)
        if not absent:
            return 0
        origin = self.origin(absent[-1])
        assert origin.hub
        origin.hub.client.read_bytes(str(origin.model.commit), absent[-1], 0, 1)  # refuses a gated model now
        folder = origin.model.folder
        space: float = free_bytes(folder) - HEADROOM - reserved
        if self.cache_limit is not None:
            held = (folder / f"{name}{end}" for name in origin.model.files for end in ("", ".part"))
            space = min(space, self.cache_limit - sum(map(size_of, held)))
        if sum(self.model.files[file].size - size_of(folder / f"{file}.part") for file in absent) <= space:
            return 0
        largest = max(map(self.model.unit_size, units))
        if largest > space:
            free = gb(max(space, 0))
            cause = f"The control node has {free} for {folder}; the largest unit takes {gb(largest)}."
            fix = "Free some space there, raise deploy.cache_gb, or move FLODL_HOME."
            raise refuse("disk-full", cause, fix)
        return min(MAX_SLOTS, int(space // largest))

    def require_space(self, units: Collection[str], fix: str = "", *, reserved: int = 0) -> int:
        """The bytes to download for these units. Refuses where the whole files do not fit this machine."""
        size = sum(self.model.files[file].size for file in self.absent_files(units))
        if self.slots_for(units, reserved=reserved):
            cause = f"{self.model.name} ({gb(size)}) does not fit in {self.cache}."
            raise refuse("disk-full", cause, f"Free some space or raise deploy.cache_gb.{fix}")
        return size

    def download(self, units: Collection[str], say: Say) -> None:
        for file in self.absent_files(units):
            if (origin := self.origin(file)).hub:
                origin.hub.download(origin.model, [file], say)

    def known_hashes(self) -> dict[str, str]:
        """The hashes of the units whose files this machine has read and checked."""
        return dict((read_stored(self._hash_file, {"units": {str: str}}) or {}).get("units", {}))

    def known_hash(self, unit: str) -> str | None:
        return self.known_hashes().get(unit)

    def learn_hashes(self, units: Collection[str], say: Say) -> None:
        """Hash the units whose hash is unknown. A file that is not here is read from the hub."""
        if not self.known_hashes().keys() >= set(units):
            with self._locked():
                if unknown := set(units) - self.known_hashes().keys():
                    self._check_files(unknown, say)

    def verify(self, units: Collection[str], say: Say) -> None:
        """Read each file of these units now. A damaged one in the cache is downloaded again."""
        with self._locked():
            self._check_files(units, say)

    def check_description(self, units: Collection[str]) -> None:
        """Before hosts download these units: the headers that place them, and any file of a folder."""
        for index, file in enumerate(self.model.files_of(units)):
            origin = self.origin(file)
            if not (index and is_gguf(file)):  # a GGUF model's are checked together
                origin._check_header(file)
            if not origin.hub and sha256_file(self.model.folder / file) != self.model.files[file].sha256:
                raise damaged_in_folder(origin.own_path(file))

    def sent_damaged(self, recorded: Mapping[str, str], say: Say) -> list[str]:
        """Of the `recorded` weight files, the stems of those that an older release made from damaged bytes.

        That release noted the hash of each unit as it sent it, and checked none against the model's files.
        """
        notes = self.cache / "units" / self.model.signature
        sent = {
            stem: sha256 if stem == unit_of(stem) else note.get("sha256")
            for stem, sha256 in recorded.items()
            if (note := read_stored(notes / f"{unit_of(stem)}.json", {"sha256": str}) or {})
            or not self.absent_files([unit_of(stem)])
        }
        self.learn_hashes([unit_of(stem) for stem, sha256 in sent.items() if sha256], say)
        return [stem for stem, sha256 in sent.items() if sha256 and sha256 != self.known_hash(unit_of(stem))]

    @contextlib.contextmanager
    def unit(
        self, unit: str, slots: int, deliveries: Collection[str] = (), say: Say = lambda text: None
    ) -> Iterator[Upload]:
        """The unit as one safetensors file, readable for the length of the block.

        `deliveries` names each unit of this deploy once for each node that is to be sent it.
        """
        self.learn_hashes([unit], say)
        tensors = self.model.units[unit]
        header = header_for(tensors)
        if not self.absent_files([unit]):
            spans = [Span(self.model.folder / at.file, at.start, at.stop) for at in tensors.values()]
            if Upload.of(unit, [header, *spans]).sha256 != self.known_hash(unit):
                self.verify([unit], say)
            yield Upload.of(unit, [header, *spans], self.known_hash(unit))
            return
        with Stream.of(self.model, slots, deliveries).slot(unit) as file:
            if not self._holds_unit(file, unit):
                self._download_unit(unit, file)
                if not self._holds_unit(file, unit):
                    self.verify([unit], say)  # the fault may lie in our note of its hash
                    self._download_unit(unit, file)
                    if not self._holds_unit(file, unit):
                        raise corrupt_download(self.model.name, unit)
            yield Upload.of(unit, [Span.whole(file)], self.known_hash(unit))

    def _holds_unit(self, file: Path, unit: str) -> bool:
        return file.exists() and sha256_file(file) == self.known_hash(unit)

    def _download_unit(self, unit: str, file: Path) -> None:
        tensors = self.model.units[unit]
        with file.open("wb") as stream:
            stream.write(header_for(tensors))
            for piece in joined((at.file, at.start, at.stop) for at in tensors.values()):
                stream.writelines(self._from_hub(*piece))

    def _check_files(self, units: Collection[str], say: Say) -> None:
        model, files = self.model, self.model.files_of(units)
        hashes, wrong = hash_units(model, files, functools.partial(self._read, say))
        if wrong:
            for file, origin in zip(wrong, map(self.origin, wrong), strict=True):
                if origin.hub is None:
                    raise damaged_in_folder(origin.own_path(file))
                if model.is_here(file):
                    origin.hub.mend(origin.model, file, say)
            hashes, wrong = hash_units(model, files, functools.partial(self._read, say))
            if wrong:
                raise corrupt_download(model.name, wrong[0])
        for file in files[:1] if is_gguf(files[0]) else files:  # a GGUF model's are checked together
            self.origin(file)._check_header(file)
        write_json(self._hash_file, {"format": FORMAT, "units": {**self.known_hashes(), **hashes}})

    def _read(self, say: Say, file: str) -> Iterable[bytes]:
        size = self.model.files[file].size
        meter = Meter(say, f"checking {file} of {self.model.name}", size)
        here = self.origin(file).hub is None or self.model.is_here(file)
        for block in read_blocks(self.model.folder / file) if here else self._from_hub(file, 0, size):
            meter.advance(len(block))
            yield block

    def _from_hub(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        origin = self.origin(file)
        assert origin.hub
        return origin.hub.client.read(str(origin.model.commit), file, start, stop)

    def _check_header(self, file: str) -> None:
        """Check a hub model's list of tensors, which came from a read of the header that no hash covered."""
        model = self.model

        def read(name: str, start: int, stop: int) -> bytes:
            if model.is_here(name):
                return read_part(model.folder / name, start, stop)
            return b"".join(self._from_hub(name, start, stop))

        if not self.hub:
            return
        if is_gguf(file):
            from .gguf.checkpoint import read_checkpoint  # it brings numpy, which others do not wait for

            sizes = {name: model.files[name].size for name in sorted(model.files)}
            is_same = read_checkpoint(sizes, read).is_that_of(model)
        else:
            listed = {name: at for name, at in model.tensors.items() if at.file == file}
            found = read_tensors(file, model.files[file].size, functools.partial(read, file))
            is_same = listed.items() <= found.items()
        if not is_same:
            self.hub.forget(model)
            raise corrupt_download(model.name, f"The header of {file}")

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return locked(self._hash_file.with_suffix(".lock"), CACHE_LOCK_WAIT)

    @property
    def _hash_file(self) -> Path:
        return self.cache / "units" / f"{self.model.signature}.json"
