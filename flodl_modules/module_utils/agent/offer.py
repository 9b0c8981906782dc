"""What a host offers a torch cohort: its GPUs, environment and folders, with its identity and token.

It is worked out again before each dial, and each time that the cohort forms.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from ..base.account import service_account
from ..base.files import digest, write_json
from ..base.findings import refuse
from ..base.layout import FORMAT, Layout, optional, read_stored
from ..base.looks import listed
from ..base.mounts import unless_hung
from ..base.proof import new_nonce
from ..data.mount import ensure_data
from ..install.release import TOKEN
from ..libtorch.judge import find_gpus
from ..script.record import Record, ScriptStore
from ..source import trees
from ..system.gpus.gpu import Gpu
from ..system.python import describe_python, interpreter_at
from .preparation import GPU_WAIT
from .recipe import Place, Recipe
from .tunnel import options_for

FOLDER_ID = ".flodl-folder-id"
FOLDER_WAIT = 20.0
_PROVEN: set[str] = set()  # so that forming a cohort does not wait for an import of torch


@dataclass(frozen=True)
class Offer:
    store: ScriptStore
    record: Record
    args: Sequence[str]
    signature: str
    build: str
    gpus: Sequence[Gpu]  # none: one rank on the CPU
    data_path: str | None
    checkpoint_path: str | None
    checkpoint_id: str | None  # the same on all hosts that see the same folder

    @property
    def python(self) -> Path:
        return self.store.python(self.record.environments[self.build])

    @property
    def cwd(self) -> Path:
        script = self.record.script
        return self.store.run / script.cwd if script.tree else Path(script.path).parent

    def lay_out(self) -> None:
        """Bring a fetched script's folder up to date, and restore its code. Never called under a job."""
        script, store = self.record.script, self.store
        if script.tree is None:
            return
        note = store.root / "placed.json"
        placed = read_stored(note, optional(tree=str)) or {}
        if "files" in placed and (store.trees / placed.get("tree", "none")).is_dir():
            # The first release noted no digests. Without them an output would be set aside under its run.
            write_json(note, {"format": FORMAT, "written": store.listing(placed["tree"])})
        listing = store.listing(script.tree)
        trees.lay_out(
            store.trees / script.tree, store.run, listing, note, store.layout.saved, tree=script.tree
        )


def offered_gpus(devices: Sequence[int] | None, env: Mapping[str, str]) -> list[Gpu]:
    gpus = [
        gpu for gpu in find_gpus(devices, env, GPU_WAIT, script=True) if gpu.offered and gpu.vendor != "apple"
    ]
    if devices and not gpus:
        cause = f"The file asks for GPU {listed(devices)}, and this host offers none."
        raise refuse("gpu-missing", cause, "See `fdl-deploy probe`, or remove `devices` to train on the CPU.")
    return [gpu for gpu in gpus if gpu.vendor == "nvidia"] or gpus  # one torch drives one vendor's


def prepare_offer(layout: Layout, recipe: Recipe, record: Record, checkpoint_path: str | None) -> Offer:
    store, script = ScriptStore(layout), record.script
    gpus = [] if recipe.libtorch == "cpu" else offered_gpus(recipe.devices, {})
    options = options_for(recipe, Place.of(layout), "data")
    folder = service_account(None).expand(checkpoint_path) if checkpoint_path else None
    args = recipe.args if script.args is None else script.args
    return Offer(
        store=store,
        record=record,
        args=args,
        signature=digest([script.signature, list(args)]),
        build=_build_for(gpus, record),
        gpus=gpus,
        data_path=ensure_data(recipe.data_path, recipe.data_source, options, check=False),
        checkpoint_path=str(folder) if folder else None,
        checkpoint_id=_folder_id(folder, make=str(checkpoint_path)[0] == "~") if folder else None,
    )


def _build_for(gpus: Sequence[Gpu], record: Record) -> str:
    if build := record.build_for(gpus):
        if record.has_own_python:
            _require_own_python(Path(record.environments[build]), gpus)
        return build
    cause = f"No installed build of torch ({listed(record.environments)}) drives {listed(gpus)}."
    raise refuse("no-torch-build", cause, "Deploy again, which installs the one that fits.")


def _require_own_python(path: Path, gpus: Sequence[Gpu]) -> None:
    """A deploy has checked it, but not on a clone's GPUs, nor on a card that has been swapped since."""
    python, cards = interpreter_at(path), [gpu.to_json() for gpu in gpus]
    key = digest([str(python), [(gpu.arch, gpu.driver) for gpu in gpus]])
    if gpus and key not in _PROVEN:
        describe_python(python, cards, {}, GPU_WAIT)
        _PROVEN.add(key)


def _folder_id(folder: Path, *, make: bool) -> str:
    """`make` is for a folder in the home. Anywhere else, one that is missing may be a missing mount."""
    return unless_hung(lambda: _read_or_make_id(folder, make), folder, "The checkpoint path", FOLDER_WAIT)


def _read_or_make_id(folder: Path, make: bool) -> str:
    file = folder / FOLDER_ID
    try:
        if make:
            folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), file.open("x") as stream:
            stream.write(new_nonce())
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")
        for _ in range(20):  # another host may be writing it
            if found := file.read_text(errors="replace")[:32]:
                return found
            time.sleep(0.1)
        file.unlink()
        raise OSError(0, f"{FOLDER_ID} was empty")
    except OSError as error:
        cause = f"Cannot write in deploy.checkpoint_path, {folder}: {error.strerror}."
        fix = "Create or mount a folder there that the service's user may write to."
        raise refuse("checkpoint-unwritable", cause, fix) from None


def node_identity(layout: Layout) -> str:
    """A random id that tells this host from another of its name. It survives reboots, and is in no image."""
    file = layout.state / "identity.json"
    if stored := read_stored(file, {"identity": str}):
        return str(stored["identity"])
    identity = new_nonce()
    write_json(file, {"format": FORMAT, "identity": identity}, 0o600)
    return identity


def current_token(layout: Layout) -> str:
    """The active release's, so that an agent which finishes a job on an older one can still be heard.

    Empty where there is none, which only open admission accepts.
    """
    with contextlib.suppress(FileNotFoundError):
        return (layout.current / TOKEN).read_text(encoding="utf-8-sig").strip()
    return ""
