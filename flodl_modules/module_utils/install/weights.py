"""A node's weight files: installing them, and reading them again for damage.

Our files lie in a subfolder of `ckpt_dir`. A checkpoint of the user's beside it is only ever read.
"""

from __future__ import annotations

import errno
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Mapping, Sequence

from ..base import commands
from ..base.account import Account
from ..base.digests import Digests, digests_of
from ..base.files import remove, size_of
from ..base.findings import Refusal, refuse
from ..base.isolate import Overdue, isolated
from ..base.layout import Layout, path_name
from ..base.ledger import DamageReports, Ledger
from ..base.owned import SAVED, fingerprint, set_aside
from ..base.records import NodeFiles, NodeSurvey

SUFFIX = ".safetensors"
RAW_BATCH = 128 << 20  # the most that is sent before it is packed, unless one unit is larger
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    "from flodl_runtime.stage.formats.pack import main; main()"
)
SLOWEST = 1e6  # bytes a second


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

    @property
    def ledger_file(self) -> Path:
        return self.folder / "ledger.json"

    def ledger(self) -> Ledger:
        return Ledger(self.ledger_file)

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


def unit_of(stem: str) -> str:
    """The unit that a file of this stem holds, packed or not."""
    return stem.partition(".")[0]


def checkpoint_ledger_file(layout: Layout) -> Path:
    return layout.state / "checkpoints.json"


def damage_reports(layout: Layout) -> DamageReports:
    return DamageReports(layout.state / "damaged")


def describe(layout: Layout, store: Store, *, readable: bool = True) -> NodeFiles:
    """What a plan needs to know of a node's files. None of them is read."""
    held, checkpoint = (store.held(), store.checkpoint()) if readable else ({}, {})
    ours, reports = Ledger(store.ledger_file if held else None), damage_reports(layout)
    theirs = Ledger(checkpoint_ledger_file(layout) if checkpoint and os.path.exists(layout.state) else None)
    units = {(one, stem): store.unit_file(one, stem) for one, stems in held.items() for stem in stems}
    own = {name: store.ckpt_dir / name for name in checkpoint}
    return {
        "held": held,
        "checkpoint": checkpoint,
        "checked": {name: theirs.hash_of(file) for name, file in own.items()},
        "once": {name: theirs.last_hash(file) for name, file in own.items()},
        "damaged": [name for name, file in own.items() if theirs.is_damaged(file)],
        "doubted": [
            *(stem for (_, stem), file in units.items() if ours.is_in_doubt(file) or reports.has(file)),
            *(name for name, file in own.items() if theirs.is_in_doubt(file) or reports.has(file)),
        ],
        # An older release recorded whatever the control node sent, which nothing had checked.
        "unproven": {
            one: {
                stem: ours.last_hash(file) for stem in stems if ours.parts(file := units[one, stem]) is None
            }
            for one, stems in held.items()
        },
    }


def without_damaged(node: NodeSurvey, damaged: Collection[str]) -> NodeSurvey:
    """That description, once the files with these stems or names have been found damaged."""
    return {
        **node,
        "held": {one: [stem for stem in stems if stem not in damaged] for one, stems in node["held"].items()},
        "checked": {name: None if name in damaged else sha for name, sha in node["checked"].items()},
        "damaged": [name for name in node["checkpoint"] if name in damaged or name in node["damaged"]],
    }


@dataclass(frozen=True)
class Packer:
    """Converts units to a node's precision, with the runtime's code in the release's environment."""

    python: Path
    app: Path
    precision: str
    stall: float

    @classmethod
    def of(cls, layout: Layout, *, app: str, environment: str, precision: str, stall: float) -> Packer:
        """`app` is the zipapp's path in the host's own folder."""
        return cls(layout.envs / environment / "bin" / "python", layout.root / app, precision, stall)

    def pack(self, files: Mapping[Path, Path]) -> None:
        """Write each target from its source."""
        paths = [str(path) for target, source in files.items() for path in (source, target)]
        command = [str(self.python), "-I", "-c", _PROGRAM, str(self.app), self.precision, *paths]
        ended = commands.run(command, stall=self.stall, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})
        if ended.ok:
            return
        try:
            refusal = Refusal.from_json(json.loads(ended.output.rpartition("\n")[2]))
        except (ValueError, LookupError, TypeError):
            cause = f"Packing the weights at {self.precision} failed with status {ended.status}."
            refusal = refuse(
                "packing-failed", cause, "See the log, and check the host's memory.", log=ended.output
            )
        raise refusal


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
    sources, saved = {}, {}
    for stem, sha in missing.items():
        file, raw = store.unit_file(signature, stem), store.unit_file(signature, unit_of(stem))
        source = store.incoming / sha if sha else raw
        found = digests_of(source)
        if found.sha256 != (sha or ledger.last_hash(raw)):
            source.unlink() if sha else ledger.mark_damaged(raw)
            cause = f"{source} has been damaged since it arrived."
            raise refuse("transfer-corrupt", cause, "Check the host's disk, and run `fdl-deploy up` again.")
        if os.path.lexists(file) and not _is_ours(file, ledger.last_hash(file), found.sha256):
            saved[file] = set_aside(file, store.folder.parent / SAVED)
        if file == raw:
            source.replace(file)
            ledger.record(file, found)
        else:
            sources[file] = source
    if sources:
        if packer is None:
            raise refuse(
                "packing-failed", "A packed unit is wanted, with no packer.", "Give the option packer."
            )
        for partial in (store.folder / signature).glob("*.partial"):  # of a packer that was killed
            remove(partial)
        packer.pack(sources)
    for file, source in sources.items():
        sha256 = ledger.record(file)
        if file in saved and _is_ours(saved[file], sha256):  # only its entry in the ledger was lost
            saved[file].unlink()
        if source.parent == store.incoming:
            source.unlink()
    return True


def _is_ours(file: Path, *sha256s: str | None) -> bool:
    return fingerprint(file) in [f"file {sha256}" for sha256 in sha256s]


def ensure_checkpoint(layout: Layout, store: Store, files: Mapping[str, str], *, check: bool) -> bool:
    """Make sure that the user's files are the model's. The result is noted in our own state."""
    ledger = Ledger(checkpoint_ledger_file(layout))
    unchecked = [name for name, sha in files.items() if ledger.hash_of(store.ckpt_dir / name) != sha]
    for name in [] if check else unchecked:
        found = ledger.hash_of(store.ckpt_dir / name) or ledger.record(store.ckpt_dir / name)
        if found != files[name]:
            cause = f"{store.ckpt_dir / name} is not this model's: its SHA-256 is {found}, not {files[name]}."
            fix = "Set pipeline.model to the checkpoint that you mean, or give the node another ckpt_dir."
            raise refuse("other-checkpoint", cause, fix, permanent=True)
    return bool(unchecked)


def spare_files(store: Store, signature: str, units: Sequence[str]) -> list[Path]:
    """What the node has received and no longer needs."""
    wanted = {store.unit_file(signature, unit) for unit in units}
    return sorted({*store.folder.glob(f"*/*{SUFFIX}*"), *store.incoming.glob("*")} - wanted)


def find_damage(
    layout: Layout,
    store: Store,
    signature: str,
    *,
    units: Collection[str] = (),
    checkpoint: Collection[str] = (),
    wrong: Collection[str] = (),
    stall: float,
    check: bool,
) -> list[str]:
    """The damaged ones among these stems of units and names of the user's files. `wrong` are known to be.

    What an interrupted deploy left in `incoming` is dropped if it is damaged, so that it is sent again.
    """

    def read(file: Path) -> Digests:
        try:
            return Digests(*isolated(lambda: _digests(file), timeout=stall + size_of(file) / SLOWEST))
        except Overdue:
            cause = f"Reading {file} does not come to an end."
            raise refuse("stalled", cause, "Check for a hung mount or a failing disk.") from None

    ours, theirs = Ledger(store.ledger_file, read), Ledger(checkpoint_ledger_file(layout), read)
    if check:
        ours.written_to = theirs.written_to = None
    files = [(stem, ours, store.unit_file(signature, stem)) for stem in units]
    files += [(name, theirs, store.ckpt_dir / name) for name in checkpoint]
    damaged = []
    for name, ledger, file in files:
        if name in wrong and ledger.hash_of(file):
            ledger.mark_damaged(file)
        if not (ledger.hash_of(file) and ledger.verify(file)):
            damaged.append(name)
        elif not check:
            damage_reports(layout).clear(file)
    for file in () if check else store.incoming.glob("?" * 64):
        if read(file).sha256 != file.name:
            file.unlink()
    return damaged


def _digests(file: Path) -> Digests:
    """A sector that cannot be read is damage like any other."""
    try:
        return digests_of(file)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return Digests("", {})
