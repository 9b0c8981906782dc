"""Who uses which variant in a libtorch folder, and which of them a cluster's deploy has installed.

The record lies in the folder itself, since workers with homes of their own may share it. What a role or
`fdl-deploy join` installs without a cluster file is not on it, and so counts as the user's.
"""

from __future__ import annotations

import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from ..base.files import remove, write_atomically
from ..base.installed import NAME, POINTER, SITE, Entry, Record, missing
from ..base.looks import read
from ..base.mounts import is_direct, mounts_below
from ..base.owned import SAVED, take_back, written_in
from ..base.processes import is_loaded
from .store import Store, discard, receipt, replaced_copies

USES = "uses"  # it stays for as long as a job may be running on it
VARIANT = "variant"
_SCRAPS = (".lock", ".checksums.json", ".incoming-*", ".download-*", "precompiled/.staging")


@dataclass(frozen=True)
class Claims:
    folder: Path  # resolved
    site: str

    @property
    def record(self) -> Record:
        return Record(self.folder / NAME, self.site)

    @property
    def _common(self) -> Record:
        return Record(self.folder / NAME, "")

    def is_kept(self) -> bool:
        """Whether a deploy has changed the folder, and this host may add to its record."""
        return os.access(self.record.folder, os.W_OK)

    def claimed(self) -> str | None:
        return next((entry.facts.get("variant") for entry in self.record.own(SITE)), None)

    def claim(self, store: Store, name: str, installs: bool, activates: bool) -> None:
        """Call it before the folder is changed. In one that no deploy has changed, nothing is written."""
        if not (installs or activates or self.is_kept()):
            return
        self._common.note_folders(missing(self.folder / "precompiled" if installs else self.folder))
        self.record.note(USES, name)
        before = next((entry.facts.get("ready") for entry in self.record.own(SITE)), None)
        self.record.note(SITE, variant=name, ready=before if installs else name)
        if installs and not (name in self._installed() and receipt(self.folder / name)):
            self._common.note(VARIANT, name, replaced=os.path.lexists(self.folder / name))
        if activates:
            known = {entry.name: entry.facts for entry in self._common.own(POINTER)}.get(store.pointer.name)
            if known is None or store.active() not in (None, *known["ours"]):
                known = {"before": store.active(), "ours": []}
            ours = sorted({*known["ours"], name})
            self._common.note(POINTER, store.pointer.name, before=known["before"], ours=ours)

    def _installed(self) -> dict[str, bool]:
        """For each variant, whether it took the place of one of the user's."""
        found = {entry.name: bool(entry.facts.get("replaced")) for entry in self._common.own(VARIANT)}
        damaged = self._common.damaged(VARIANT, own=True)
        for name in (f"precompiled/{one.name}" for one in self.folder.glob("precompiled/*") if damaged):
            if self._common.file(Entry(VARIANT, name, "", "", {})) in damaged:
                found[name] = not all(map(receipt, replaced_copies(self.folder, name)))
        return found

    def _pointers(self) -> dict[str, str]:
        return {file.name: read(file).strip().partition("\n")[0] for file in self.folder.glob(".active*")}

    def _is_ours(self, name: str) -> bool:
        path = self.folder / name
        direct = is_direct(self.folder, path / "lib", mounts_below(self.folder / "precompiled"))
        return direct and not mounts_below(path) and bool(receipt(path))

    def spare(self) -> list[Path]:
        """This host's claims that have lapsed, and the variants that nobody needs."""
        older = [entry for entry in self.record.own(USES) if entry.name != self.claimed()]
        lapsed = [entry for entry in older if not is_loaded(self.folder / entry.name)]
        claims = [entry for entry in self.record.entries(USES) if entry not in lapsed]
        needed = {*self._pointers().values(), *(entry.name for entry in claims)}
        # A job that began before its variant was replaced runs on, and only its own machine can see it.
        needed.update(f"{one.name}-previous" for one in claims if one.machine != socket.gethostname())
        ours = [name for name, replaced in self._installed().items() if not replaced]
        copies = [one for name in self._installed() for one in replaced_copies(self.folder, name)]
        names = [*ours, *(f"precompiled/{one.name}" for one in copies)]
        folders = [self.folder / name for name in names if name not in needed and self._is_ours(name)]
        if folders and self.record.damaged(USES) != self.record.damaged(USES, own=True):
            folders = []  # another host's job may run on any of them
        unused = [folder for folder in folders if not is_loaded(folder)]
        return [*map(self.record.file, lapsed), *unused, *self.folder.glob("precompiled/.removing-*")]

    def prune(self) -> None:
        for _ in range(2):  # hosts that prune at once have each seen the other's claim
            for path in self.spare():
                discard(path) if path.parent.name == "precompiled" else remove(path)

    def give_up(self) -> None:
        for entry in self.record.own():
            self.record.drop(entry)
        for file in self.record.damaged(own=True):
            remove(file)
        if not self.record.damaged():  # or another's claim may be among them
            self.prune()

    def undo(self, *, check: bool) -> list[str]:
        """Put the folder back as it was found. Returns what stays of our variants, in words."""
        pointers, stays = self._pointers(), []
        for entry in [] if check else self._common.own(POINTER):
            if pointers.get(entry.name) in entry.facts["ours"]:
                file, before = self.folder / entry.name, entry.facts["before"]
                write_atomically(file, before + "\n") if before else remove(file)
        for name, replaced in self._installed().items():
            place, previous = self.folder / name, self.folder / f"{name}-previous"
            copies = replaced_copies(self.folder, name)
            # Without the user's to put back, ours stands in for it.
            users = [one for one in copies if not receipt(one)] if replaced else []
            for folder in [place, *copies] if users or not replaced else copies:
                # A check comes while our own job still runs.
                if self._is_ours(f"precompiled/{folder.name}") and (check or not is_loaded(folder)):
                    others = take_back(folder, written_in(folder), check=True).others
                    stays += [f"{one} is not as we wrote it: see {self.folder / SAVED}" for one in others]
                    if not check:
                        discard(folder)
                elif mounts_below(folder) or receipt(folder):
                    stays.append(f"{folder} stays: a process or a mount uses it")
            if users and not check and not os.path.lexists(place):
                with contextlib.suppress(FileNotFoundError):  # another host was quicker
                    (previous if previous in users else users[-1]).rename(place)
        mounts = mounts_below(self.folder / "precompiled")
        for path in [path for pattern in _SCRAPS for path in self.folder.glob(pattern) if not check]:
            shared = path.name == ".checksums.json" and any(self.folder.glob("precompiled/*/.receipt.json"))
            if is_direct(self.folder, path, mounts) and not shared:
                remove(path)
        return stays
