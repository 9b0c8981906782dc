"""A GGUF model on the control node. Its folder lies in the cache, with links to the model's own files."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from flodl_modules.module_utils.base.files import digest, locked, remove, sha256_file, size_of, write_json
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.layout import FORMAT, read_stored
from flodl_modules.module_utils.base.ledger import stamp
from flodl_modules.module_utils.base.progress import Say

from ....records import CACHE_LOCK_WAIT
from ..folder import ledger_of, read_part, weight_file
from ..hub import DESCRIPTION, is_intact, tensors_in, with_digest
from ..model import Model
from .files import is_gguf, parts_of


def names_a_file(path: Path) -> bool:
    """Whether pipeline.model means a GGUF file, and no folder. Ollama's files have no ending."""
    return path.is_file() or (is_gguf(path.name) and not path.is_dir())


def files_of(path: Path) -> list[str]:
    """The names of the model's files, which lie side by side. None is read."""
    if not path.is_file():
        cause = f"The model file {path} does not exist on the control node."
        fix = "Correct pipeline.model. A GGUF model on the hub is named as owner/name:Q4_K_M."
        raise refuse("unknown-model", cause, fix, permanent=True)
    present = {file.name for file in path.parent.iterdir() if file.is_file()}
    return parts_of(path.name, present, str(path.parent))


def open_file(path: Path, cache: Path, say: Say, scratch: Path | None = None) -> Model:
    """Read the headers, unless that is done, and hash the files. With `scratch`, the cache is only read."""
    paths = {name: path.with_name(name) for name in files_of(path)}
    key = digest([[str(file), stamp(file), file.stat().st_ctime_ns] for file in paths.values()])
    folders = [root / "gguf" / digest(str(path)) / key for root in (cache, scratch) if root]
    folder = next(filter(_is_described, folders), None) or _describe(paths, folders[-1])
    ledger = ledger_of(path, cache, scratch)
    files = {name: weight_file(ledger, file, say) for name, file in paths.items()}
    return Model(str(path), None, folder, files, tensors_in(read_stored(folder / DESCRIPTION) or {}))


def _is_described(folder: Path) -> bool:
    record = read_stored(folder / DESCRIPTION, {"hashes": {str: str}}) or {}
    return (
        "hashes" in record
        and is_intact(record, folder)
        and all((folder / one).is_file() for one in record["links"])
    )


def _describe(paths: dict[str, Path], folder: Path) -> Path:
    from .checkpoint import read_checkpoint  # it brings numpy, which other models do not wait for

    sizes = {name: size_of(file) for name, file in paths.items()}
    checkpoint = read_checkpoint(sizes, lambda name, start, stop: read_part(paths[name], start, stop))
    with locked(folder.parent / "lock", CACHE_LOCK_WAIT):
        if not _is_described(folder):
            for earlier in filter(Path.is_dir, folder.parent.iterdir()):  # of other versions of the files
                remove(earlier)
            record = {
                "format": FORMAT,
                "hashes": {name: sha256_file(folder / name) for name in checkpoint.write(folder)},
                "links": list(paths),
                "tensors": {name: asdict(tensor) for name, tensor in checkpoint.tensors.items()},
            }
            for name, file in paths.items():
                (folder / name).symlink_to(file)
            write_json(folder / DESCRIPTION, with_digest(record))
    return folder
