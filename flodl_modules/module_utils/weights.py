"""A node's tensors on its own disk: one file for each unit (the embedding, a layer, the head).

Our files lie in a subfolder of `ckpt_dir`. A checkpoint of the user's beside it is only ever read.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from .account import Account
from .files import remove, sha256_file, size_of, write_json
from .findings import refuse
from .layout import FORMAT, Layout, path_name, read_stored
from .model.storage import unit_of
from .packer import Packer
from .stamps import stamp

SUFFIX = ".safetensors"
RAW_BATCH = 128 << 20  # the most that is sent before it is packed, unless one unit is larger


class Ledger:
    """The hashes of files as they were last checked, so that weights are not read again on every run."""

    def __init__(self, path: Path, written_to: Path | None = None) -> None:
        self._path = written_to or path
        self._files: dict[str, Any] = (read_stored(path) or {}).get("files", {})

    def hash_of(self, file: Path) -> str | None:
        entry = self._files.get(str(file))
        return entry["sha256"] if entry and file.exists() and entry["stamp"] == stamp(file) else None

    def last_hash(self, file: Path) -> str | None:
        """What the file was when it was last read, whatever has become of it since."""
        return self._files[str(file)]["sha256"] if str(file) in self._files else None

    def record(self, file: Path, sha256: str) -> None:
        self._files = {name: entry for name, entry in self._files.items() if Path(name).exists()}
        self._files[str(file)] = {"sha256": sha256, "stamp": stamp(file)}
        write_json(self._path, {"format": FORMAT, "files": self._files})

    def measure(self, file: Path) -> str:
        """The file's hash, read from the file only if it has changed."""
        known = self.hash_of(file)
        if known is None:
            known = sha256_file(file)
            self.record(file, known)
        return known


@dataclass(frozen=True)
class Store:
    """Where one node keeps its tensors. Nodes never share one, even on a shared `ckpt_dir`."""

    ckpt_dir: Path
    folder: Path

    @classmethod
    def of(cls, account: Account, ckpt_dir: str, cluster: str, host: str, port: int) -> Store:
        root = account.expand(ckpt_dir)
        return cls(root, root / "flodl-shards" / cluster / f"{path_name(host)}-{port}")

    @property
    def incoming(self) -> Path:
        return self.folder / "incoming"

    def ledger(self) -> Ledger:
        return Ledger(self.folder / "ledger.json")

    def unit_file(self, signature: str, unit: str) -> Path:
        return self.folder / signature / (unit + SUFFIX)

    def held(self) -> dict[str, list[str]]:
        """The stems of the intact files here, by model signature."""
        ledger = self.ledger()
        units: dict[str, list[str]] = {}
        for file in sorted(self.folder.glob("*/*" + SUFFIX)):
            if ledger.hash_of(file):
                units.setdefault(file.parent.name, []).append(file.stem)
        return units

    def checkpoint(self) -> dict[str, int]:
        """The sizes of the user's own weight files."""
        return {file.name: size_of(file) for file in sorted(self.ckpt_dir.glob("*" + SUFFIX))}


def checkpoint_ledger(layout: Layout) -> Ledger:
    return Ledger(layout.state / "checkpoints.json")


def ensure_units(
    store: Store, signature: str, units: Mapping[str, str], packer: Packer | None = None, *, check: bool
) -> bool:
    """Move delivered units into place, or pack them there.

    `units` has, by the stem of each wanted file, the SHA-256 that names the delivered unit. Where that is
    empty, the file is packed from the node's own unpacked one.
    """
    ledger = store.ledger()
    missing = {}
    for stem, sha in units.items():
        known = ledger.hash_of(store.unit_file(signature, stem))
        if known is None or (stem == unit_of(stem) and known != sha):
            missing[stem] = sha
    if check or not missing:
        return bool(missing)
    (store.folder / signature).mkdir(parents=True, exist_ok=True)
    sources = {}
    for stem, sha in missing.items():
        file, raw = store.unit_file(signature, stem), store.unit_file(signature, unit_of(stem))
        if file == raw:
            (store.incoming / sha).replace(file)
            ledger.record(file, sha)
        else:
            sources[file] = store.incoming / sha if sha else raw
    if sources:
        if packer is None:
            raise refuse(
                "packing-failed", "A packed unit is wanted, with no packer.", "Give the option packer."
            )
        for partial in (store.folder / signature).glob("*.partial"):  # of a packer that was killed
            remove(partial)
        packer.pack(sources)
    for file, source in sources.items():
        ledger.record(file, sha256_file(file))
        if source.parent == store.incoming:
            source.unlink()
    return True


def ensure_checkpoint(layout: Layout, store: Store, files: Mapping[str, str], *, check: bool) -> bool:
    """Make sure that the user's files are the model's. The result is noted in our own state."""
    ledger = checkpoint_ledger(layout)
    unchecked = [name for name, sha in files.items() if ledger.hash_of(store.ckpt_dir / name) != sha]
    for name in [] if check else unchecked:
        found = ledger.measure(store.ckpt_dir / name)
        if found != files[name]:
            cause = f"{store.ckpt_dir / name} is not this model's: its SHA-256 is {found}, not {files[name]}."
            fix = "Set pipeline.model to the checkpoint that you mean, or give the node another ckpt_dir."
            raise refuse("other-checkpoint", cause, fix, permanent=True)
    return bool(unchecked)


def spare_files(store: Store, signature: str, units: Sequence[str]) -> list[Path]:
    """What the node has received and no longer needs."""
    wanted = {store.unit_file(signature, unit) for unit in units}
    return sorted({*store.folder.glob(f"*/*{SUFFIX}*"), *store.incoming.glob("*")} - wanted)
