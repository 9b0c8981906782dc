"""Removes what a stopped cluster has installed on this host. It all runs as the user of its services."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from .. import commands
from ..files import read_json, remove
from ..findings import Finding, Refusal
from ..installed import FOLDER, LENT, LIBTORCH, LINGER, SITE, TREE, Entry, Record
from ..layout import Layout
from ..libtorch.claims import Claims
from ..probe.looks import quoted, read
from ..probe.storage import is_direct, mounts_below
from ..release import JOIN
from ..services.managers import PATIENCE, USER, Units, lingers
from ..site import Site
from . import outputs
from .places import is_as_noted, resolved, sign_off

BEHIND = "a link or a mount is in the way"


@dataclass
class Purge:
    site: Site
    check: bool
    steps: list[str] = field(default_factory=list)
    stays: list[str] = field(default_factory=list)  # what is left on purpose, each with the reason
    faults: list[Finding] = field(default_factory=list)  # what a later purge may yet remove
    for_root: list[Entry] = field(default_factory=list)

    def run(self) -> None:
        """An entry goes after what it names, so a purge that is interrupted can be run again."""
        home = resolved(self.site.layout.flodl_home)
        layout = Layout(home / self.site.layout.root.relative_to(self.site.layout.flodl_home))
        record = Record.of(layout)
        known, pending = record.entries(), []
        if not self.check and is_direct(home, layout.root / "lock", []) and (layout.root / "lock").exists():
            with layout.lock():  # an interrupted deploy's module may still be building an environment
                pass
        for entry in record.own(TREE) + record.own(LIBTORCH):
            try:
                done = self._tree(entry) if entry.kind == TREE else self._libtorch(entry, layout)
            except Refusal as refusal:
                self.faults += refusal.findings
                done = False
            pending += [] if done else [entry]
        if record.own(SITE) and not any(entry.path == home / "libtorch" for entry in record.own(LIBTORCH)):
            self._leave(Claims(home / "libtorch", record.site), layout)  # it may have used another's
        parents = self._own_folder(home, layout)
        self._linger(record)
        lasting = (FOLDER, LENT, LINGER)
        spent = [entry for entry in record.own() if entry.kind not in lasting and entry not in pending]
        self.steps += ["remove the record of what was installed"] if spent else []
        if not self.check:
            for entry in spent:
                record.drop(entry)
            self.for_root += sign_off(record, known, first=parents)

    def _tree(self, entry: Entry) -> bool:
        path = entry.path
        if not is_as_noted(entry) or mounts_below(path):
            self.stays.append(f"{path} stays: {BEHIND}")
            return False
        if os.path.lexists(path):
            self.steps.append(f"remove {path}")
            return self.check or remove(path)
        return True

    def _own_folder(self, home: Path, layout: Layout) -> list[Path]:
        """Returns the folders around it, which are ours by their names."""
        root, mounts = layout.root, mounts_below(home / "clusters")
        if not is_direct(home, root / "any", mounts):
            self.stays.append(f"{root} stays: {BEHIND}")
            return []
        if outputs.ours_in(layout):
            self.steps.append(f"remove {root}")
            if not self.check:
                outputs.clear(layout)
        self.stays += [f"{point} stays: it is a mount" for point in mounts_below(root)]
        for run in [] if self.check else outputs.run_folders(layout):
            if is_direct(root, run, mounts) and run.exists():
                self.stays.append(f"{run} stays: it holds what your program wrote")
        return [root, *list(root.parents)[:2]]

    def _libtorch(self, entry: Entry, layout: Layout) -> bool:
        if not is_as_noted(entry) or entry.path.is_symlink():
            self.stays.append(f"{entry.path} stays: {BEHIND}")
            return False
        self._leave(Claims(entry.path, entry.site), layout)
        return True

    def _leave(self, claims: Claims, layout: Layout) -> None:
        known = claims.record.entries()
        if not known:
            return
        if not self.check:
            claims.give_up()
        users = {entry.site for entry in claims.record.entries(SITE)} - {claims.site}
        if claims.folder == (layout.flodl_home / "libtorch").resolve():
            users |= _trainers(layout)
        if users:
            self.steps += (
                [f"give up {claims.folder}"] if any(one.site == claims.site for one in known) else []
            )
            self.stays.append(f"{claims.folder} stays while {', '.join(sorted(users))} may use it")
            return
        self.steps.append(f"remove our libtorch from {claims.folder}")
        if not self.check:
            self.stays += [f"{folder} stays: a process or a mount uses it" for folder in claims.undo()]
            self.for_root += sign_off(claims.record, known)

    def _linger(self, record: Record) -> None:
        account, machine = self.site.account, socket.gethostname()
        ours = [one for one in record.entries(LINGER) if one.site == record.site or one.machine == machine]
        if ours and lingers(account):
            units = Units(self.site, USER)
            others = [
                one for one in units.folder.glob("flodl-*") if not one.name.startswith(units.file("").stem)
            ]
            if any(f"ConditionHost=|{machine}\n" in read(file) for file in others):
                self.stays.append(f"linger stays: another cluster of {account.name} needs it")
                return
            self.steps.append("disable linger")
            command = ["loginctl", "--no-ask-password", "disable-linger", account.name]
            if not self.check and not (ended := commands.run(command, stall=PATIENCE)).ok:
                self.stays.append(f"linger stays: {quoted(ended.output)}")
        for entry in [] if self.check else ours:
            record.drop(entry)


def _trainers(layout: Layout) -> set[str]:
    """The home's other floDl hosts whose file names no libtorch: they take the active one, with no claim."""
    found = set()
    for file in layout.root.parents[2].glob(f"*/hosts/*/current/{JOIN}.json"):
        other, settings = Layout(file.parents[1]), read_json(file) or {}
        if other != layout and not settings.get("script") and not settings.get("recipe", {}).get("libtorch"):
            found.add(Record.of(other).site)
    return found
