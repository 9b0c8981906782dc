"""The roster of every place where a cluster is installed, and the control node's copy of it.

Copies lie on the control node and on two hosts, and any may lag. So each entry has a version, the newest
wins, and an entry that is done with stays as a marker. A host's copy is not trusted: it holds nothing that
ssh or a shell would run, and each value is checked.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import canonical, digest, remove, write_json
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.layout import ABSENT, read_stored
from flodl_modules.module_utils.base.layout import FORMAT as LOCAL_FORMAT
from flodl_modules.module_utils.base.remote import parse_host, parse_ssh

from ..config import Cluster
from ..records import control_home

FORMAT = 2  # format 1 has no marks, former or source
PRESENT = "present"  # in the file
LEFT = "left"  # no longer in it, and may still run
RETIRED = "retired"  # stopped; its files are there until a purge
GONE = "gone"  # purged or forgotten
MAX_MARKERS = 256
MAX_ENTRIES = 4096
_WAY = {"identity_file": (str, None, ABSENT), "options": ([str], ABSENT), "variables": (dict, ABSENT)}
_LOCAL = {"roster": str, "ways": ({str: _WAY}, ABSENT)}
_CLUSTER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@dataclass(frozen=True)
class Login:
    host: str
    port: int | None = None
    user: str | None = None

    def __post_init__(self) -> None:
        parse_host(self.host)
        if self.user is not None and (
            parse_ssh(f"{self.user}@host")["user"] != self.user or _has_shell_characters(self.user)
        ):
            raise ValueError(self.user)
        if self.port is not None and not (type(self.port) is int and 0 < self.port < 65536):
            raise ValueError(self.port)


def _has_shell_characters(user: str) -> bool:
    """ssh puts the login's name into a ProxyCommand's shell line."""
    return any(character in "'`\"$;&<>|(){}" for character in user)


@dataclass(frozen=True)
class Entry:
    """One installation of the cluster: a host, with the user and home that it runs under."""

    name: str
    user: str  # who runs the services
    home: str  # the flodl home, as the host resolved it
    machine: str
    login: Login
    local: bool = False  # the control node that deployed it was this machine
    become: bool = False
    head: str = ""  # a digest of the controller or launcher that it follows
    asked: str = ""  # a digest of the settings that led to this user and home
    ends: tuple[Login, ...] = ()  # where its keys are authorized
    marks: tuple[str, ...] = ()  # digests of the machine's hostname, machine id and SSH host keys
    former: str = ""  # the cluster's name when this was installed, if deploy.name has changed since
    source: str = ""  # the file that last deployed it, as `LocalRoster.source` names it
    state: str = PRESENT
    version: int = field(default=0, compare=False)

    @property
    def key(self) -> str:
        return digest([self.name, self.user, self.home, self.machine, *filter(None, [self.former])])

    @property
    def identity(self) -> dict[str, Any]:
        """As `is_same_machine` takes it."""
        return {"machine": self.machine, "marks": list(self.marks)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Entry:
        ends = tuple(Login(**end) for end in data["ends"])
        marks = tuple(data.get("marks", ()))
        entry = cls(**{**data, "login": Login(**data["login"]), "ends": ends, "marks": marks})
        parse_host(entry.name)
        texts = (entry.user, entry.home, entry.machine, entry.head, entry.asked, entry.source, *marks)
        flags = (entry.local, entry.become)
        if not (
            all(type(text) is str and "\0" not in text for text in texts)
            and all(type(flag) is bool for flag in flags)
            and entry.home.startswith("/")
            and (entry.former == "" or _CLUSTER_NAME.fullmatch(entry.former))
            and entry.state in (PRESENT, LEFT, RETIRED, GONE)
            and type(entry.version) is int
        ):
            raise ValueError(entry)
        return entry


class Roster:
    """A set of entries, in which the newest version of each wins."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries: dict[str, Entry] = {}
        self.merge(entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(sorted(self._entries.values(), key=lambda entry: (entry.name, entry.key)))

    def having(self, *states: str) -> list[Entry]:
        return [entry for entry in self if entry.state in states]

    def present_as(self, name: str) -> list[Entry]:
        return [entry for entry in self._entries.values() if (entry.name, entry.state) == (name, PRESENT)]

    def merge(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            known = self._entries.get(entry.key)
            if known is None or _rank(entry) > _rank(known):
                self._entries[entry.key] = entry

    def put(self, entry: Entry, state: str = PRESENT) -> None:
        """Store the entry, if it has changed. Its version is the time, or else one more than the last."""
        known, entry = self._entries.get(entry.key), replace(entry, state=state)
        if entry != known:
            version = max(int(time.time() * 1000), known.version + 1 if known else 0)
            self._entries[entry.key] = replace(entry, version=version)

    def follow(self, seen: Collection[Entry], names: Collection[str]) -> None:
        """Mark `seen` as present, and what they replace or the file's host `names` lack as left."""
        keys, looked_at = {entry.key for entry in seen}, {entry.name for entry in seen}
        for entry in self.having(PRESENT):
            if entry.key not in keys and (entry.name not in names or entry.name in looked_at):
                self.put(entry, LEFT)
        for entry in seen:
            self.put(entry)

    def strangers(self, names: Collection[str], heads: Collection[str]) -> list[str]:
        """If no entry follows one of `heads`, this is another cluster's roster: its hosts beyond `names`."""
        present = self.having(PRESENT)
        ours = any(entry.head in heads for entry in present)
        return [] if ours else [entry.name for entry in present if entry.name not in names]

    def text(self) -> str:
        markers = sorted(self.having(RETIRED, GONE), key=_rank)[-MAX_MARKERS:]
        kept = Roster([*self.having(PRESENT, LEFT), *markers])
        return canonical({"format": FORMAT, "hosts": [asdict(entry) for entry in kept]})

    @classmethod
    def parse(cls, text: str | None, place: str) -> Roster:
        """A damaged copy counts as none, and a damaged entry as absent."""
        try:
            record = json.loads(text or "")
            newer, listed = record["format"] > FORMAT, list(record.get("hosts", ()))[:MAX_ENTRIES]
        except (ValueError, TypeError, LookupError, RecursionError):
            return cls()
        if newer:
            cause = f"The roster on {place} has format {record['format']}, written by a newer flodl-deploy."
            raise refuse("newer-format", cause, "Upgrade flodl-deploy on this control node.", permanent=True)
        return cls(filter(None, map(_entry_or_none, listed)))


def _rank(entry: Entry) -> tuple[int, str]:
    return entry.version, repr(entry)


def _entry_or_none(data: Any) -> Entry | None:
    try:
        return Entry.from_json(data)
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


class LocalRoster:
    """The control node's copy. Clusters may share a name, so it is named by file, overlay and inventories."""

    def __init__(self, cluster: Cluster, inventories: Sequence[str]) -> None:
        self._cluster, self._inventories = cluster, inventories
        sources = {os.path.realpath(one) if os.path.exists(one) else one for one in inventories}
        file, overlay = os.path.realpath(cluster.path), os.environ.get("FDL_ENV", "").strip()
        self._origin = [file, overlay, sorted(sources - {file})]
        self.source = f"{file}#{digest(self._origin)}"
        self._homes = (control_home(cluster), service_account(None).flodl_home(None))
        name = self._file_name(cluster.name)
        self._file, usual = (home / "clusters" / cluster.name / "control" / name for home in self._homes)
        # deploy.home moves this copy too, so a link that does not move leads to the last one.
        self._link = Path.home() / ".ansible" / "flodl" / name
        self._is_usual = self._file == usual
        self._older = {one.resolve() for one in (usual, self._link) if os.path.exists(one)}
        self._older.discard(self._file.resolve())
        self._predecessor: LocalRoster | None = None
        self.roster, self.ways = Roster(), dict[str, Any]()
        records = (read_stored(file, _LOCAL, entries="ways") for file in (*self._older, self._file))
        for record in filter(None, records):
            self.roster.merge(Roster.parse(record["roster"], "this control node"))
            self.ways.update(record.get("ways", {}))

    def _file_name(self, cluster: str) -> str:
        return f"roster-{digest([cluster, *self._origin])}.json"

    @property
    def home(self) -> Path | None:
        """The control node's home at the last deploy, where deploy.home has changed since."""
        if self._predecessor:
            return self._predecessor.home or self._predecessor._homes[0]
        return next((file.parents[3] for file in self._older if not self._file.exists()), None)

    def follow_rename(self) -> None:
        """Where nothing is deployed under the file's name, take in the cluster that it last deployed."""
        if any(not entry.former for entry in self.roster.having(PRESENT)):
            return
        copies = self._all_copies()
        for entry in self.roster.having(PRESENT):  # another file may have deployed the old name since
            if self._is_taken_over(entry.former, [replace(entry, former="")], copies):
                self.roster.put(entry, GONE)
        names = {file.parents[1].name for file in copies}
        names = {name for name in names if any(file.name == self._file_name(name) for file in copies)}
        candidates = [
            LocalRoster(replace(self._cluster, name=name), self._inventories)
            for name in sorted(names - {self._cluster.name})
        ]
        candidates = [
            local
            for local in candidates
            if local._shares_a_host()
            and not local._is_taken_over(local._cluster.name, local.roster.having(PRESENT), copies)
        ]
        if not candidates:
            return
        self._predecessor = old = max(candidates, key=lambda local: _newest(local.roster))
        if self._cluster.faults:
            raise self._in_doubt(old._cluster.name)
        for entry in old.roster:
            name = entry.former or old._cluster.name
            renamed = replace(entry, former="" if name == self._cluster.name else name)
            self.roster.merge([renamed])
            if entry.key in old.ways:
                self.ways.setdefault(renamed.key, old.ways[entry.key])

    def _all_copies(self) -> set[Path]:
        kept = (file for home in self._homes for file in home.glob("clusters/*/control/roster-*.json"))
        linked = (link.resolve() for link in self._link.parent.glob("roster-*.json") if link.exists())
        return {*kept, *linked}

    def _shares_a_host(self) -> bool:
        hosts, present = self._cluster.hosts, self.roster.having(PRESENT)
        names = {name for host in hosts for name in (host.name, host.ssh and host.ssh.target)}
        return any(not hosts or names & {entry.name, entry.login.host} for entry in present)

    def _is_taken_over(self, cluster: str, entries: list[Entry], copies: set[Path]) -> bool:
        """Whether another file has deployed these entries of that cluster since."""
        merged, keys = Roster(entries), {entry.key for entry in entries}
        for file in (file for file in copies if file.parents[1].name == cluster):
            merged.merge(Roster.parse((read_stored(file) or {}).get("roster"), "this control node"))
        return any(self.is_another_files(entry) for entry in merged if entry.key in keys)

    def is_another_files(self, entry: Entry) -> bool:
        """Whether it was last deployed from another file, overlay or inventory, and that file is here."""
        return entry.source != self.source and os.path.isfile(entry.source.rpartition("#")[0])

    def _in_doubt(self, deployed: str) -> Refusal:
        cause = f"This file was deployed as {deployed}. With its faults it reads as {self._cluster.name}."
        doubt = Finding("conflict", cause, "Correct the file: the cluster's name is not guessed at.")
        return Refusal([*self._cluster.faults, doubt], permanent=True)

    def save(self) -> None:
        ways = {entry.key: self.ways[entry.key] for entry in self.roster if entry.key in self.ways}
        record = {"format": LOCAL_FORMAT, "roster": self.roster.text(), "ways": ways}
        if record != read_stored(self._file):
            write_json(self._file, record, 0o600)
        with contextlib.suppress(OSError):
            if self._is_usual or self._link.resolve() != self._file.resolve():
                remove(self._link)
            if not (self._is_usual or self._link.is_symlink()):
                self._link.parent.mkdir(parents=True, exist_ok=True)
                self._link.symlink_to(self._file)
            for file in self._older:
                remove(file)
        if self._predecessor:
            self._predecessor.discard()

    def discard(self) -> None:
        for file in (self._file, self._link, *self._older):
            remove(file)
        with contextlib.suppress(OSError):
            for folder in self._file.parents[:3]:
                folder.rmdir()
        if self._predecessor:
            self._predecessor.discard()


def _newest(roster: Roster) -> int:
    return max(entry.version for entry in roster)


def anchors(cluster: Cluster) -> list[str]:
    """All hosts, in the order of preference for holding the lock and the roster, whatever the file's."""
    controller = cluster.controller.host if cluster.controller else None
    ranked = sorted(cluster.hosts, key=lambda host: (host.name != controller, host.optional, host.name))
    return [host.name for host in ranked]


def with_departed(
    rows: Iterable[Mapping[str, Any]], results: Iterable[Mapping[str, Any] | None], *, check: bool
) -> list[dict[str, Any]]:
    """A result's rows, with the hosts that have left the file. `results` are those of the roster's tasks.

    An earlier home or user of a host goes into that host's own row.
    """
    merged = {row["host"]: dict(row) for row in rows}
    for gone in (row for result in results for row in (result or {}).get("hosts", ())):
        name, steps = gone["host"], gone["steps"]
        told = steps if check else steps[:1] if name in merged else []
        row = merged.setdefault(name, {"host": name, "state": gone["state"], "notes": []})
        row["notes"] = [*told, *gone["notes"], *row["notes"]]
        if check:
            row.update(steps=[*steps, *row.get("steps", ())], restarts=row.get("restarts", []))
            row["state"] = "differs" if steps else row["state"]
        if "findings" in gone:
            row["warnings"] = gone["findings"]
    return list(merged.values())
