"""A run's view of the roster: the control node's copy, with the hosts' copies laid over it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.config import Host
from flodl_deploy.fleet.keeper import COPIES
from flodl_deploy.fleet.roster import GONE, LEFT, PRESENT, RETIRED, Entry, LocalRoster, Roster, anchors

from ...module_utils.base.findings import WARNING, Finding, Refusal, refuse
from ...module_utils.base.machine import is_same_machine
from ..action import ClusterAction, plain
from ..deadline import deadline
from .departure import LOOK_WAIT, Departure, Row, unreachable
from .entries import asked_of, head_of, is_at, way_of
from .other_host import OtherHost


class RosterAction(ClusterAction):
    @cached_property
    def local_roster(self) -> LocalRoster:
        return LocalRoster(self.cluster, plain(self.variables.get("ansible_inventory_sources") or []))

    @cached_property
    def names(self) -> set[str]:
        return {host.name for host in self.cluster.hosts}

    @cached_property
    def playing(self) -> dict[str, Mapping[str, Any]]:
        """The variables of each host that this run may change, the anchors first."""
        playing = set(self.variables["ansible_play_hosts"])
        return {name: self.variables["hostvars"][name] for name in anchors(self.cluster) if name in playing}

    @property
    def is_limited(self) -> bool:
        return bool(self.variables["flodl_file"]["outside"])

    def adopt(self, standings: Mapping[str, Mapping[str, Any]], *, quietly: bool = False) -> None:
        """Merge the hosts' copies, given what each host says of itself.

        A machine of another cluster with this name must not lead us to stop that cluster.
        """
        own = self.local_roster.roster
        names = self.names | {entry.name for entry in own}
        heads = {*(head_of(self.cluster, host) for host in self.cluster.hosts), *(one.head for one in own)}
        formers = {"", *(entry.former for entry in own)}
        for name, found in standings.items():
            copy = Roster.parse(plain(found.get("roster")), name)
            theirs = Roster(entry for entry in copy if entry.former in formers)
            # Another control node may have forgotten the machine that ours still expects.
            dropped = {entry.key for entry in theirs.having(LEFT, RETIRED, GONE)}
            if found and any(entry.key not in dropped for entry in self.disputed(name, found)):
                continue
            if not (strangers := theirs.strangers(names, heads)):
                own.merge(theirs)
            elif not quietly:
                cause = f"{name} was last in a cluster {self.cluster.name} with {', '.join(strangers)}."
                fix = "Those hosts are left alone. If they were ours, stop them with the old file's `down`."
                Display().warning(str(Finding("other-cluster", cause, fix, WARNING)))
        self.local_roster.follow_rename()

    def recorded(self, name: str) -> list[Entry]:
        """What is deployed at this host's address. A new address in the file may well be a new machine."""
        return [entry for entry in self.local_roster.roster.present_as(name) if self._is_current(entry)]

    def _is_current(self, entry: Entry) -> bool:
        return is_at(entry, self.member(entry.name), self.variables["hostvars"][entry.name])

    def disputed(self, name: str, found: Mapping[str, Any]) -> list[Entry]:
        """Those of `recorded` that are not on the machine which has answered."""
        others = (
            one
            for one in self.local_roster.roster.present_as(name)
            if not is_same_machine(one.identity, found)
        )
        return list(filter(self._is_current, others))

    def check_forgettable(self, patterns: Sequence[str], replaced: Iterable[str]) -> None:
        roster = self.local_roster.roster
        known = {*replaced, *(entry.name for entry in roster.having(LEFT, RETIRED, GONE))}
        if unknown := [one for one in patterns if not any(is_named(name, [one]) for name in known)]:
            left = ", ".join(entry.name for entry in roster.having(LEFT))
            fix = f"Name one of {left}." if left else "Take the host out of the file first."
            cause = f"{unknown[0]} is not a host that has left {self.cluster.path}, nor was it replaced."
            raise refuse("not-in-cluster", cause, fix, permanent=True)

    def forget(self, old: Departure) -> Row:
        row = old.forget(succeeded=old.entry.name in self.names and not old.entry.former)
        self.local_roster.roster.put(old.entry, GONE)
        return row

    def member(self, name: str) -> Host:
        host = self.cluster.host(name)
        assert host
        return host

    def site(self, name: str) -> dict[str, Any]:
        host = self.member(name)
        return {"cluster": self.cluster.name, "host": name, "home": host.home, "user": host.user}

    def on_copy(self, name: str, text: str | None = None) -> dict[str, Any]:
        """Read a host's copy, or write it. Empty for a host that fails."""
        try:
            with deadline(LOOK_WAIT, name):
                return OtherHost.to(self, name).call("roster", **self.site(name), text=text)
        except Refusal as refusal:
            if text:
                self.say(f"keeps no copy of the roster: {refusal.findings[0].cause}", host=name)
            return {}

    def store(self, copies: Mapping[str, str | None]) -> None:
        """`copies` has the hosts that could keep one, the fittest first, with what each has now."""
        if self._task.check_mode:
            return
        self.local_roster.save()
        text = self.local_roster.roster.text()
        for name in list(copies)[:COPIES]:
            if copies[name] != text:
                self.on_copy(name, text)

    def remove_purged(self) -> None:
        """After a purge of the play's hosts. The roster stays for as long as it has any other."""
        roster = self.local_roster.roster
        for entry in (entry for entry in roster.having(PRESENT) if entry.name in self.playing):
            roster.put(entry, LEFT if self.has_moved(entry) else GONE)
        if not self._task.check_mode:
            self.local_roster.save() if roster.having(PRESENT, LEFT, RETIRED) else self.local_roster.discard()

    def has_moved(self, entry: Entry) -> bool:
        """Whether the file may now mean another place by that name. Only a survey could be sure."""
        return bool(entry.former) or entry.asked != asked_of(
            self.member(entry.name), self.playing[entry.name]
        )

    def departures(self, entries: Iterable[Entry]) -> list[Departure]:
        """A host that this control node never deployed is tried with the ssh options of one that it has."""
        name = next(iter(self.playing))
        usual = {**way_of(self.cluster, self.member(name), self.playing[name]), "variables": {}}
        return [Departure(self, entry, self.local_roster.ways.get(entry.key, usual)) for entry in entries]

    def visit(
        self,
        departures: Sequence[Departure],
        work: Callable[[Departure], Row | None],
        fatal: Sequence[str] = (),
    ) -> list[Row]:
        """A host that the cluster has done without cannot fail the run. It stays on the roster."""
        faults, rows = unreachable(departures), []
        for old in departures:
            try:
                if old not in faults and (row := work(old)):
                    rows.append(row)
            except Refusal as refusal:
                if refusal.findings[0].code in fatal:
                    raise
                faults[old] = refusal.findings[0].cause
        for old, why in faults.items():
            old.fault = why
            finding = old.left_running(why)
            Display().warning(str(finding))
            rows.append({**old.row(LEFT), "steps": [], "findings": [finding.to_json()]})
        return rows

    def report(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Ansible counts a change for the host that ran this task, so `steps_by_host` has the true ones."""
        steps: dict[str, list[str]] = {}
        for row in (row for row in rows if row["steps"]):
            steps.setdefault(row["host"], []).extend(row["steps"])
        text = "\n".join(f"{host}: {step}" for host in steps for step in steps[host])
        diff = {"diff": {"prepared": text}} if text else {}
        return {"changed": bool(steps), "steps_by_host": steps, "hosts": list(rows), **diff}


def is_named(host: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(host, pattern) for pattern in patterns)
