"""A model in a folder on the control node."""

from __future__ import annotations

import functools
from pathlib import Path

from flodl_modules.module_utils.base.digests import Digests
from flodl_modules.module_utils.base.files import digest, sha256_file, size_of
from flodl_modules.module_utils.base.findings import Refusal, gb, refuse
from flodl_modules.module_utils.base.ledger import Ledger
from flodl_modules.module_utils.base.progress import Say

from .embedding import read_embedding
from .model import Model, WeightFile, read_tensors, weight_files


def weights_in(folder: Path) -> list[str]:
    """The names of its weight files, none of which is read. Refuses a folder with no model that we run."""
    if not folder.is_dir():
        cause = f"The model folder {folder} does not exist on the control node."
        raise refuse("unknown-model", cause, "Correct pipeline.model, or give a hub name.", permanent=True)
    present = {file.name for file in folder.iterdir() if file.is_file()}
    read_embedding(folder)
    return weight_files(str(folder), present, folder.joinpath)


def open_folder(folder: Path, cache: Path, say: Say, scratch: Path | None = None) -> Model:
    """Read the model's headers and hash its files. With `scratch`, new hashes go there, not in the cache."""
    ledger, files, tensors = ledger_of(folder, cache, scratch), {}, {}
    for name in weights_in(folder):
        path = folder / name
        tensors.update(read_tensors(str(name), size_of(path), functools.partial(read_part, path)))
        files[name] = weight_file(ledger, path, say)
    model = Model(str(folder), None, folder, files, tensors)
    for path in model.controller_files().values():
        _checked_hash(ledger, path)
    return model


def ledger_of(model: Path, cache: Path, scratch: Path | None) -> Ledger:
    """The hashes of a model's files."""
    record = cache / "folders" / f"{digest(str(model))}.json"
    ledger = Ledger(record, lambda file: Digests(sha256_file(file), {}))
    ledger.written_to = scratch / "hashes.json" if scratch else record
    return ledger


def weight_file(ledger: Ledger, path: Path, say: Say) -> WeightFile:
    known = None if ledger.is_in_doubt(path) else ledger.hash_of(path)
    if known is None:
        say(f"hashing {path.name} ({gb(size_of(path))})")
    return WeightFile(size_of(path), known or _checked_hash(ledger, path))


def _checked_hash(ledger: Ledger, file: Path) -> str:
    """A file's hash. One with a new size or time is a new version, and any other must hash as before."""
    if not (ledger.hash_of(file) or ledger.is_damaged(file)):
        return ledger.record(file)
    if not ledger.verify(file):
        raise damaged_in_folder(file)
    return str(ledger.hash_of(file))


def damaged_in_folder(file: Path) -> Refusal:
    cause = f"{file} is damaged: its content has changed, though its size and time have not."
    fix = "Restore it from a good copy. If you changed it on purpose, `touch` it."
    return refuse("damaged-checkpoint", cause, fix, permanent=True)


def read_part(path: Path, start: int, stop: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(start)
        return stream.read(stop - start)
