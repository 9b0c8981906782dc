"""Every place where a cluster has been installed, and whether the file still names it.

Copies lie on the control node and on two hosts, and any may lag. So each entry has a version, the newest
wins, and an entry that is done with stays as a marker. A host's copy is not trusted: it holds nothing that
ssh or a shell would run, and each value is checked.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from flodl_modules.module_utils.base.files import canonical, digest
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.remote import parse_host, parse_ssh

FORMAT = 2  # format 1 has no marks, former or source
PRESENT = "present"  # in the file
LEFT = "left"  # no longer in it, and may still run
RETIRED = "retired"  # stopped; its files are there until a purge
GONE = "gone"  # purged or forgotten
MAX_MARKERS = 256
MAX_ENTRIES = 4096
_CLUSTER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def with_departed(
    rows: Iterable[Mapping[str, Any]], results: Iterable[Mapping[str, Any] | None], *, check: bool
) -> list[dict[str, Any]]:
    """`results` are the roster's tasks'. An earlier home or user of a host goes into that host's own row."""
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


@dataclass(frozen=True)
class Login:
    host: str
    port: int | None = None
    user: str | None = None

    def __post_init__(self) -> None:
        parse_host(self.host)
        if self.user is not None and (parse_ssh(f"{self.user}@host")["user"] != self.user or _odd(self.user)):
            raise ValueError(self.user)
        if self.port is not None and not (type(self.port) is int and 0 < self.port < 65536):
            raise ValueError(self.port)


@dataclass(frozen=True)
class Entry:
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


def _odd(user: str) -> bool:
    """ssh puts the login's name into a ProxyCommand's shell line."""
    return any(character in "'`\"$;&<>|(){}" for character in user)


class Roster:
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
        """The clock orders it after what this control node has not seen, and the count after what it has."""
        known, entry = self._entries.get(entry.key), replace(entry, state=state)
        if entry != known:
            version = max(int(time.time() * 1000), known.version + 1 if known else 0)
            self._entries[entry.key] = replace(entry, version=version)

    def follow(self, seen: Collection[Entry], names: Collection[str]) -> None:
        """`names` are the file's hosts, and `seen` those that this run has looked at."""
        keys, looked_at = {entry.key for entry in seen}, {entry.name for entry in seen}
        for entry in self.having(PRESENT):
            if entry.key not in keys and (entry.name not in names or entry.name in looked_at):
                self.put(entry, LEFT)
        for entry in seen:
            self.put(entry)

    def strangers(self, names: Collection[str], heads: Collection[str]) -> list[str]:
        """Its hosts beyond `names`, if it is another cluster's roster: one that follows none of `heads`."""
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
