"""The control node's copy of a roster, with the ssh settings that only this machine may act on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import digest, remove, write_json
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.layout import FORMAT, read_stored

from ..config import Cluster
from ..records import control_home
from .roster import GONE, PRESENT, Entry, Roster


def anchors(cluster: Cluster) -> list[str]:
    """All hosts, the fittest first, in an order that does not depend on the file's."""
    controller = cluster.controller.host if cluster.controller else None
    ranked = sorted(cluster.hosts, key=lambda host: (host.name != controller, host.optional, host.name))
    return [host.name for host in ranked]


class LocalRoster:
    """Unrelated clusters often share a name, so the file, overlay and inventories tell them apart."""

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
        for record in filter(None, map(read_stored, [*self._older, self._file])):
            self.roster.merge(Roster.parse(record.get("roster"), "this control node"))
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
        record = {"format": FORMAT, "roster": self.roster.text(), "ways": ways}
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
