"""Removes what a stopped cluster has installed on this host. All but `finish_as_root` runs as its user."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

from ..agent.tunnel import remove_stale_sockets
from ..base.account import Account
from ..base.files import remove
from ..base.findings import Finding, Refusal
from ..base.installed import (
    FAR_LINE,
    FOLDER,
    LENT,
    LIBTORCH,
    LINGER,
    NEEDED,
    SITE,
    TREE,
    Entry,
    Record,
    mount_holding,
)
from ..base.layout import Layout, optional, read_stored
from ..base.looks import quoted, read
from ..base.mounts import STALE, is_direct, mounts_below, stale, unless_hung
from ..base.owned import MOST_NAMED, SAVED, Remains, take_back
from ..base.site import Site
from ..data.mount import is_running, units_of
from ..deploy.written import LEDGER, disposable_logs, saved_units, written_in_host, written_in_store
from ..install.release import JOIN
from ..install.weights import SUFFIX, Store
from ..libtorch.claims import Claims
from ..system.services import SYSTEM, USER, Units, lingers, loginctl

TIMEOUT = 10.0
IRREPLACEABLE = (SITE, TREE, LIBTORCH, FAR_LINE)  # the kinds of entry whose damage must not go unseen
BEHIND = "a link or a mount is in the way"
NOT_OURS = "we did not write it, or it has changed since"
# The folders of a host's own that are named as a whole.
HOLDS = {
    **dict.fromkeys(("source/run", "script/run"), "what your program wrote"),
    **dict.fromkeys(("logs", "script/torchrun-logs"), "the logs of your training runs"),
    SAVED: "the files that were set aside",
}


@dataclass
class Purge:
    site: Site
    check: bool
    nodes: Sequence[Mapping[str, Any]] = ()  # the file's, each with ckpt_dir and port
    has_root: bool = False  # whether `finish_as_root` follows
    steps: list[str] = field(default_factory=list)
    stays: list[str] = field(default_factory=list)  # what is left on purpose, each with the reason
    faults: list[Finding] = field(default_factory=list)  # what a later purge may yet remove
    for_root: list[Entry] = field(default_factory=list)

    def run(self) -> None:
        """An entry goes after what it names, so a purge that is interrupted can be run again."""
        home = resolved(self.site.layout.flodl_home)
        layout = Layout(home / self.site.layout.root.relative_to(self.site.layout.flodl_home))
        record = Record.of(layout)
        known, pending, damaged = record.entries(), [], record.damaged(own=True)
        direct = is_direct(home, layout.root / "any", mounts_below(home / "clusters"))
        if not self.check and direct and (layout.root / "lock").exists():
            with layout.lock():  # an interrupted deploy's module may still be building an environment
                pass
        deployed = bool(record.own(SITE) or damaged or (direct and layout.releases.is_dir()))
        recovered = self._unrecorded_stores(record, layout, direct, bool(damaged)) if deployed else []
        stores = record.own(TREE) + [entry for entry in recovered if entry not in record.own(TREE)]
        for entry in stores + record.own(LIBTORCH):
            try:
                done = self._store(entry) if entry.kind == TREE else self._libtorch(entry, layout)
            except Refusal as refusal:
                self.faults += refusal.findings
                done = False
            pending += [] if done else [entry]
        usual = record.place(LIBTORCH, Path(os.path.realpath(home / "libtorch")))
        if deployed and not any(entry.path == usual.path for entry in record.own(LIBTORCH)):
            self._release_libtorch(Claims(usual.path, record.site), layout)  # it may have used another's
        if direct:
            self._own_folder(layout, [entry.path for entry in stores if entry not in pending])
        else:
            self.stays.append(f"{layout.root} stays: {BEHIND}")
        self.stays += [f"{file} stays: {NOT_OURS}" for file in saved_units(self.site)]
        self._linger(record)
        mended = [record.file(entry) for entry in (*recovered, usual, Entry(SITE, "", record.site, "", {}))]
        lost = [one for kind in IRREPLACEABLE for one in record.damaged(kind, own=True) if one not in mended]
        self.faults += map(_unreadable, lost)
        lasting = (FOLDER, LENT, LINGER)
        spent = [record.file(one) for one in record.own() if one.kind not in lasting and one not in pending]
        spent += [file for file in record.damaged(own=True) if file not in lost]
        noted = any(entry not in pending for entry in recovered)  # a check has not recorded them
        self.steps += ["remove the record of what was installed"] if spent or noted else []
        self.stays = list(dict.fromkeys(self.stays))
        if not self.check:
            remove_stale_sockets()
            for file in spent:
                remove(file)
            around = [folder for entry in recovered for folder in list(entry.path.parents)[:2]]
            around += [layout.root, *list(layout.root.parents)[:2]] if direct else []  # ours by their names
            self.for_root += _remove_empty_folders(record, known, first=around)

    def _unrecorded_stores(self, record: Record, layout: Layout, direct: bool, damaged: bool) -> list[Entry]:
        """The folders of weights that a release or the file names, and the record has lost."""
        manifests = [layout.manifest(one.name) for one in layout.releases.glob("*")] if direct else []
        nodes: list[Mapping[str, Any]] = [
            *self.nodes,
            *(node for one in manifests if one for node in one.get("nodes", {}).values()),
        ]
        site, recorded = self.site, record.own(TREE)
        found: list[Entry] = []
        for node in nodes:
            folder = Store.of(site.account, node["ckpt_dir"], site.cluster, site.host, node["port"]).folder
            if damaged or not any(entry.path.name == folder.name for entry in recorded):
                try:
                    entry = record.place(TREE, resolved(folder.parent) / folder.name, weights=True)
                except Refusal as refusal:
                    self.faults += refusal.findings
                    continue
                is_there = entry.path.exists() or record.file(entry).exists()
                if is_there and not any(one.path == entry.path for one in (*recorded, *found)):
                    found.append(entry)
        for entry in [] if self.check else found:  # before the releases go
            record.note(TREE, entry.name, **entry.facts)
        return found

    def _store(self, entry: Entry) -> bool:
        path = entry.path
        if not is_as_noted(entry) or mounts_below(path) or path.is_symlink():
            self.stays.append(f"{path} stays: {BEHIND}")
            return False
        written = written_in_store(path)
        if LEDGER not in written and any(path.glob(f"*/*{SUFFIX}")):
            cause = (
                f"{path} stays: {LEDGER} there is lost or damaged, so our weights cannot be told from yours."
            )
            raise Refusal([Finding("record-damaged", cause, "Delete that folder yourself, and purge again.")])
        written.pop(LEDGER, None)  # it stays beside any file that does
        remains = take_back(path, written, check=self.check)
        others = [one for one in remains.others if one != path / LEDGER]
        if not self.check and not others:
            remove(path)
        self._report(path, Remains(remains.any_ours or bool(remains.others and not others), others))
        if (path.parent / SAVED).exists():
            self.stays.append(f"{path.parent / SAVED} stays: it holds {HOLDS[SAVED]}")
        return True

    def _own_folder(self, layout: Layout, stores: Sequence[Path]) -> None:
        root = layout.root
        remains = take_back(
            root, {**disposable_logs(layout), **written_in_host(layout, stores)}, check=self.check
        )
        for name, what in HOLDS.items():
            if any(root / name in (one, *one.parents) for one in remains.others):
                self.stays.append(f"{root / name} stays: it holds {what}")
        rest = [
            one for one in remains.others if not any(root / name in (one, *one.parents) for name in HOLDS)
        ]
        self._report(root, remains, rest)
        self.stays += [f"{point} stays: it is a mount" for point in remains.mounts]

    def _report(self, folder: Path, remains: Remains, named: Sequence[Path] | None = None) -> None:
        named = remains.others if named is None else named
        if remains.any_ours:
            self.steps.append(f"remove {folder}" if remains.is_empty else f"remove our files from {folder}")
        self.stays += [f"{path} stays: {NOT_OURS}" for path in named[:MOST_NAMED]]
        if len(named) > MOST_NAMED:
            self.stays.append(f"{len(named) - MOST_NAMED} more stay in {folder}")

    def _libtorch(self, entry: Entry, layout: Layout) -> bool:
        if not is_as_noted(entry) or entry.path.is_symlink():
            self.stays.append(f"{entry.path} stays: {BEHIND}")
            return False
        self._release_libtorch(Claims(entry.path, entry.site), layout)
        return True

    def _release_libtorch(self, claims: Claims, layout: Layout) -> None:
        known = claims.record.entries()
        if (claims.folder / SAVED).exists():
            self.stays.append(f"{claims.folder / SAVED} stays: it holds {HOLDS[SAVED]}")
        if not (known or claims.record.damaged()):
            return
        unknown = set(claims.record.damaged(SITE)) - set(claims.record.damaged(own=True))
        if not self.check:
            claims.give_up()
        users = {entry.site for entry in claims.record.entries(SITE)} - {claims.site}
        users |= {f"the cluster of the damaged record {file}" for file in unknown}
        if claims.folder == (layout.flodl_home / "libtorch").resolve():
            users |= _trainers(layout)
        if users:
            self.steps += (
                [f"give up {claims.folder}"] if any(one.site == claims.site for one in known) else []
            )
            self.stays.append(f"{claims.folder} stays while {', '.join(sorted(users))} may use it")
            return
        self.steps.append(f"remove our libtorch from {claims.folder}")
        self.stays += claims.undo(check=self.check)
        if not self.check:
            self.for_root += _remove_empty_folders(claims.record, known)

    def _linger(self, record: Record) -> None:
        account, machine = self.site.account, socket.gethostname()
        ours = [one for one in record.entries(LINGER) if one.site == record.site or one.machine == machine]
        if ours and lingers(account):
            needing = {USER: f"\nConditionHost=|{machine}\n", SYSTEM: f"\nUser={account.name}\n"}
            if any(line in read(file) for kind, line in needing.items() for file in self._other_units(kind)):
                self.stays.append(f"linger stays: another cluster of {account.name} needs it")
                return
            self.steps.append("disable linger")
            if not self.check and self.has_root:  # the user may not be allowed to
                self.for_root.append(ours[0])
            elif not self.check:
                self.stays += _disable_linger(account)
        for entry in [] if self.check else ours:
            record.drop(entry)

    def _other_units(self, kind: str) -> list[Path]:
        units = Units(self.site, kind)
        own = units.file("").stem
        return [one for one in units.folder.glob("flodl-*.service") if not one.name.startswith(own)]


def _disable_linger(account: Account) -> list[str]:
    """Returns a note if it stays."""
    ended = loginctl("disable-linger", account.name)
    return [] if ended.ok else [f"linger stays: {quoted(ended.output)}"]


def _unreadable(file: Path) -> Finding:
    cause = f"The record {file} is damaged, so what it named may still be there."
    fix = "Remove this cluster's flodl-shards in an older ckpt_dir, its libtorch in a worker's path, or its"
    return Finding("record-damaged", cause, f"{fix} lines at a far end. Then delete that file.")


def _trainers(layout: Layout) -> set[str]:
    """The home's other floDl hosts whose file names no libtorch: they take the active one, with no claim."""
    found = set()
    for file in layout.root.parents[2].glob(f"*/hosts/*/current/{JOIN}.json"):
        other = Layout(file.parents[1])
        settings = read_stored(file, optional(recipe=dict), any_format=True) or {}
        if other != layout and not settings.get("script") and not settings.get("recipe", {}).get("libtorch"):
            found.add(Record.of(other).site)
    return found


def resolved(folder: Path) -> Path:
    """Refuses a folder whose file system does not answer."""

    def ask() -> str:
        for place in (folder, *folder.parents):
            try:
                os.statvfs(place)  # reaches the server, where stat may not
                break
            except OSError as error:
                if error.errno in STALE:
                    raise Refusal([stale(folder, "The folder", error)]) from None
        return os.path.realpath(folder)

    return Path(unless_hung(ask, folder, "The folder", TIMEOUT))


def is_as_noted(entry: Entry) -> bool:
    """Whether no link and no other mount lies on the way to it now. A mount that is new is not asked."""
    path, noted = entry.path, entry.facts["mount"]
    if Path(noted) in Path(mount_holding(path)).parents:
        return False
    return resolved(path.parent) == path.parent and mount_holding(path) == noted  # an automount is back now


def _remove_empty_folders(
    record: Record, known: Sequence[Entry], *, first: Sequence[Path] = ()
) -> list[Entry]:
    """Remove the empty folders of every host that has been purged, and with the last host the record.

    `known` are its entries from before this host left: a host that leaves at the same time may take the
    record away. Returns what is left for root to do.
    """
    now = record.entries()
    staying = {entry.site for entry in now if entry.kind == SITE}
    shared = mount_holding(Path(os.path.realpath(record.folder)))

    def is_here(entry: Entry) -> bool:
        ours = entry.site == record.site or entry.machine == socket.gethostname()
        return ours or entry.facts.get("mount") == shared

    needed = [entry.path for entry in now if entry.kind == NEEDED and is_here(entry)]
    every = {record.file(one): one for one in (*known, *now) if one.kind in (FOLDER, LENT)}.values()
    due = [one for one in every if one.site not in staying and is_here(one)]
    due.sort(key=lambda entry: entry.name, reverse=True)
    around = [entry for entry in due if entry.path in record.folder.parents]
    for folder in first:
        _rmdir(folder)
    denied = _remove_each(record, [entry for entry in due if entry not in around], needed)
    if any(entry.kind in (SITE, TREE) for entry in now) or any(map(record.damaged, IRREPLACEABLE)):
        return denied
    remove(record.folder)
    return denied + _remove_each(record, around, needed)


def _remove_each(record: Record, folders: Sequence[Entry], needed: Collection[Path]) -> list[Entry]:
    denied = []
    for entry in folders:
        with contextlib.suppress(Refusal):  # an empty folder is not worth failing for
            if _is_needed(entry, needed) or not is_as_noted(entry):
                continue
            error = errno.EPERM if entry.kind == LENT else _rmdir(entry.path)
            if error in (errno.EACCES, errno.EPERM):
                denied.append(entry)
            elif error in (0, errno.ENOENT):
                record.drop(entry)
    return denied


def _is_needed(entry: Entry, needed: Collection[Path]) -> bool:
    """The mount unit of a cluster with another home may be about to mount there."""
    if entry.path in needed or entry.path in mounts_below(entry.path):
        return True
    return bool(entry.facts.get("point")) and is_running(units_of(entry.path))


def _rmdir(folder: Path) -> int:
    try:
        folder.rmdir()
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def finish_as_root(account: Account, denied: Sequence[Entry]) -> list[str]:
    """The user writes the record, so root touches only that user's linger, empty folders, and what held them.

    Returns what stays.
    """
    gone: list[Path] = []
    for entry in (one for one in denied if one.kind != LINGER):
        path = entry.path
        with contextlib.suppress(OSError):
            if os.path.realpath(path) != str(path):
                continue
            theirs = path.stat().st_uid == account.uid
            if entry.kind == LENT and theirs and _only_root_writes(path.parents) and not os.listdir(path):
                os.chown(path, 0, entry.facts["group"], follow_symlinks=False)
            elif entry.kind == FOLDER and (theirs or any(path == one.parent for one in gone)):
                path.rmdir()
                gone.append(path)
    return _disable_linger(account) if any(entry.kind == LINGER for entry in denied) else []


def _only_root_writes(folders: Sequence[Path]) -> bool:
    return all(status.st_uid == 0 and not status.st_mode & 0o002 for status in map(os.stat, folders))
