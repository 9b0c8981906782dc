"""Describes and downloads a Hugging Face model at one commit. Once described, it opens offline."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from flodl_modules.module_utils.base.download import download
from flodl_modules.module_utils.base.files import digest, locked, remove, sha256_file, write_json
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.layout import ABSENT, FORMAT, exactly, path_name, read_stored
from flodl_modules.module_utils.base.progress import Meter, Say
from flodl_modules.module_utils.model.tensors import EMBED

from ...records import CACHE_LOCK_WAIT
from .gguf.files import tagged
from .hub_client import HubClient
from .model import (
    ADAPTER,
    ADAPTER_CONFIG,
    Model,
    Tensor,
    WeightFile,
    for_controller,
    read_object,
    read_tensors,
    weight_files,
)

T = TypeVar("T")
DESCRIPTION = "flodl-model.json"
_FILE = exactly(size=int, sha256=str)
_TENSOR = exactly(file=str, start=int, stop=int, dtype=str, shape=[int])
_DESCRIBED = (  # one with hashes has a digest of itself too, and the first release's has neither
    {"hashes": {str: str}},
    {"hashes": ABSENT, "small": [str], "files": {str: _FILE}, "tensors": {str: _TENSOR}},
)


@dataclass(frozen=True)
class Hub:
    """One model of the hub, with its folder in the cache."""

    name: str  # owner/name, and for a GGUF model a colon and its tag
    cache: Path
    stall: float
    say: Say = lambda text: None  # told when the hub makes us wait

    @property
    def client(self) -> HubClient:
        return HubClient(self.name, self.stall, self.say)

    @property
    def root(self) -> Path:
        return self.cache / "models" / path_name(self.name.replace("/", "--"))

    def open(
        self,
        revision: str | None,
        commit: str | None = None,
        scratch: Path | None = None,
        deployed: Mapping[str, str] | None = None,
    ) -> Model:
        """A branch or tag keeps the commit that it first named here, unless `commit` says otherwise.

        With `scratch`, a model that the cache does not know is described there, and the cache stays as it is.
        `deployed` has the hashes of the small files that the cluster runs with, at `commit`.
        """
        pin = self.root / "pins" / f"{path_name(revision or 'main')}.json"
        commit = commit or (read_stored(pin, {"commit": str}) or {}).get("commit")
        if commit and not scratch:
            self._add_hashes(commit, deployed or {})
        model = self._stored(commit) if commit else None
        if model is None and scratch:
            return replace(self, cache=scratch).open(revision, commit)
        if model is None:
            model = self._describe(commit or revision or "main")
            write_json(pin, {"format": FORMAT, "commit": model.commit})
        return model

    def download(self, model: Model, files: Sequence[str], say: Say) -> None:
        with locked(self.root / "lock", CACHE_LOCK_WAIT):
            for name in files:
                if not model.is_here(name):
                    file = model.files[name]
                    meter = Meter(say, f"downloading {name} of {model.name}", file.size)
                    self._download(str(model.commit), name, file.size, file.sha256, meter)

    def mend(self, model: Model, name: str, say: Say) -> None:
        """Download a damaged file over itself, which takes no room and disturbs no other reader."""
        size = model.files[name].size
        meter = Meter(say, f"downloading {name} again, as the cache's copy is damaged", size)
        with (model.folder / name).open("r+b") as stream:
            for block in self.client.read(str(model.commit), name, 0, size):
                meter.advance(stream.write(block))

    def forget(self, model: Model) -> None:
        """Drop the model's description, so that the next run asks the hub again."""
        remove(model.folder / DESCRIPTION)

    def _add_hashes(self, commit: str, deployed: Mapping[str, str]) -> None:
        """Add the small files' hashes to an older release's description: the hub's, else as deployed."""
        folder = self.root / commit
        record = read_stored(folder / DESCRIPTION, _DESCRIBED)
        if record is None or "hashes" in record:
            return
        try:
            self._describe(commit)
        except Refusal:
            if all((folder / name).is_file() for name in record["small"]):
                hashes = {name: deployed.get(name) or sha256_file(folder / name) for name in record["small"]}
                write_json(folder / DESCRIPTION, with_digest({**record, "hashes": hashes}))

    def _stored(self, commit: str) -> Model | None:
        record = read_stored(self.root / commit / DESCRIPTION, _DESCRIBED)
        if record is None or not is_intact(record, self.root / commit):
            return None
        if not record.get("whole_tokenizer") and _reads_further_files(self.root / commit):
            return None
        if not record.get("whole_tokenizer") and EMBED not in record["tensors"]:  # it may be for embeddings
            return None
        files = {name: WeightFile(**file) for name, file in record["files"].items()}
        return Model(self.name, commit, self.root / commit, files, tensors_in(record))

    def _describe(self, revision: str) -> Model:
        """Download the small files, read the weight files' headers, and store that as the description."""
        client = self.client
        commit, present = client.listing(revision)
        folder = self.root / path_name(commit)

        @functools.cache
        def small_file(name: str) -> Path:
            path, (size, etag) = folder / name, client.size_and_hash(commit, name)
            if path.is_file() and _matches(path, etag):
                return path
            remove(path)
            self._download(commit, name, size, None)
            if not _matches(path, etag):
                remove(path)
                raise corrupt_download(self.name, name)
            return path

        with locked(self.root / "lock", CACHE_LOCK_WAIT):
            files, tag = {}, self.name.partition(":")[2]
            names = (
                tagged(client.repository, tag, present)
                if tag
                else weight_files(self.name, present, small_file)
            )
            facts = _each(functools.partial(client.size_and_hash, commit), names)
            for name, (size, etag) in zip(names, facts, strict=True):
                files[name] = WeightFile(size, etag if len(etag) == 64 else sha256_file(small_file(name)))
            sizes, read = (
                {name: file.size for name, file in files.items()},
                functools.partial(client.read_bytes, commit),
            )
            if tag:
                from .gguf.checkpoint import read_checkpoint  # it brings numpy, which others do not wait for

                checkpoint = read_checkpoint(sizes, read)
                tensors, small = (
                    checkpoint.tensors,
                    {name: folder / name for name in checkpoint.write(folder)},
                )
            else:
                headers = _each(
                    lambda name: read_tensors(name, sizes[name], functools.partial(read, name)), names
                )
                tensors = {name: at for header in headers for name, at in header.items()}
                wanted = for_controller(present) + [ADAPTER_CONFIG] * (ADAPTER in files)
                small = {name: small_file(name) for name in wanted}
            record = {
                "format": FORMAT,
                "small": list(small),
                "hashes": {name: sha256_file(path) for name, path in small.items()},
                "whole_tokenizer": True,
                "files": {name: asdict(file) for name, file in files.items()},
                "tensors": {name: vars(tensor) for name, tensor in tensors.items()},
            }
            write_json(folder / DESCRIPTION, with_digest(record))
        return Model(self.name, commit, folder, files, tensors)

    def _download(
        self, commit: str, file: str, size: int, sha256: str | None, meter: Meter | None = None
    ) -> None:
        with self.client.as_refusals():
            download(
                self.client.url(commit, file),
                self.root / path_name(commit) / file,
                size=size,
                sha256=sha256,
                read=functools.partial(self.client.read, commit, file),
                advance=meter.advance if meter else lambda size: None,
            )


def _each(ask: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
    """Several at once, as a large model has hundreds of files. The first goes alone, to meet any refusal."""
    yield from map(ask, names[:1])
    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(ask, names[1:])


def corrupt_download(model: str, file: str) -> Refusal:
    cause = f"{file} of {model} did not arrive with the hash that the hub gives for it."
    return refuse("download-corrupt", cause, "Check the proxy or mirror in between, then run again.")


def _matches(file: Path, etag: str) -> bool:
    if len(etag) == 40:
        data = file.read_bytes()
        return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest() == etag
    return not etag or sha256_file(file) == etag


def tensors_in(record: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: Tensor(**{**at, "shape": tuple(at["shape"])}) for name, at in record["tensors"].items()}


def with_digest(record: Mapping[str, Any]) -> dict[str, Any]:
    """The description with a digest of itself. It says where each tensor lies, so damage must show."""
    return {**record, "digest": digest({key: value for key, value in record.items() if key != "digest"})}


def is_intact(record: Mapping[str, Any], folder: Path) -> bool:
    if "hashes" not in record:  # an older release wrote it, and this run may not add them
        return all((folder / name).is_file() for name in record["small"])
    files = ((folder / name, sha256) for name, sha256 in record["hashes"].items())
    return record == with_digest(record) and all(
        file.is_file() and sha256_file(file) == one for file, one in files
    )


def _reads_further_files(folder: Path) -> bool:
    """Whether AutoTokenizer looks for files that the first release did not download."""
    path = folder / "tokenizer_config.json"
    settings = read_object(path) if path.is_file() else {}
    return "added_tokens_decoder" not in settings or "fast_tokenizer_files" in settings
