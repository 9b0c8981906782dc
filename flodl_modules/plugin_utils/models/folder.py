"""A model in a folder on the control node."""

from __future__ import annotations

import functools
from pathlib import Path

from ...module_utils.files import digest, size_of
from ...module_utils.findings import gb, refuse
from ...module_utils.weights import Ledger
from ..progress import Say
from .model import Model, WeightFile, weight_files
from .safetensors import read_tensors


def weights_in(folder: Path) -> list[str]:
    """The names of its weight files, none of which is read. Refuses a folder with no model that we run."""
    if not folder.is_dir():
        cause = f"The model folder {folder} does not exist on the control node."
        raise refuse("unknown-model", cause, "Correct pipeline.model, or give a hub name.", permanent=True)
    present = {file.name for file in folder.iterdir() if file.is_file()}
    return weight_files(str(folder), present, folder.joinpath)


def open_folder(folder: Path, cache: Path, say: Say, scratch: Path | None = None) -> Model:
    """With `scratch`, new hashes are noted there and not in the cache."""
    ledger = Ledger(cache / "folders" / f"{digest(str(folder))}.json", scratch and scratch / "hashes.json")
    files, tensors = {}, {}
    for name in weights_in(folder):
        path, size = folder / name, size_of(folder / name)
        tensors.update(read_tensors(str(name), size, functools.partial(read_part, path)))
        if ledger.hash_of(path) is None:
            say(f"hashing {name} ({gb(size)})")
        files[name] = WeightFile(size, ledger.measure(path))
    return Model(str(folder), None, folder, files, tensors)


def read_part(path: Path, start: int, stop: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(start)
        return stream.read(stop - start)
