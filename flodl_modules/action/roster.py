"""Keeps the roster in step with the file during a deploy, and retires the hosts that have left it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from flodl_deploy.config import Cluster
from flodl_deploy.fleet.keeper import COPIES
from flodl_deploy.fleet.roster import GONE, LEFT, PRESENT, RETIRED, Entry, anchors
from flodl_deploy.planning.records import Plan
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.machine import keys_differ, wrong_machine
from flodl_modules.module_utils.base.records import Surveys
from flodl_modules.plugin_utils.action import plain
from flodl_modules.plugin_utils.fleet.copies import RosterAction, is_named
from flodl_modules.plugin_utils.fleet.departure import Departure, Row
from flodl_modules.plugin_utils.fleet.entries import entry_of, way_of
from flodl_modules.plugin_utils.fleet.other_host import OtherHost

ARGUMENTS = {
    "step": {"type": "str", "required": True, "choices": ["follow", "retire"]},
    "force": {"type": "bool", "default": False},
    "forget": {"type": "list", "elements": "str", "default": []},
}


class ActionModule(RosterAction):
    def act(self) -> dict[str, Any]:
        given = plain(self.validate_argument_spec(ARGUMENTS)[1])
        return self.update_roster(**given)

    def update_roster(self, step: str, force: bool = False, forget: Sequence[str] = ()) -> dict[str, Any]:
        self.force, self.given_up, first = force, forget, step == "follow"
        self.adopt(self.surveys, quietly=not first)
        replaced = [name for name, survey in self.surveys.items() if self.disputed(name, survey)]
        if first and (wrong := [name for name in replaced if not is_named(name, self.given_up)]):
            raise wrong_machine(wrong, "up")
        self.local_roster.roster.follow(self.seen.values(), self.names)
        for name, entry in self.seen.items():
            self.local_roster.ways[entry.key] = way_of(self.cluster, self.member(name), self.playing[name])
        if first:
            self.check_forgettable(self.given_up, replaced)
            return self._follow()
        rows = self._retire()
        self.store(self._copies())
        return self.report(rows)

    @cached_property
    def surveys(self) -> Surveys:
        return {name: theirs["flodl_survey"] for name, theirs in self.playing.items()}

    @cached_property
    def seen(self) -> dict[str, Entry]:
        entries = (
            entry_of(self.cluster, self.member(n), self.playing[n], s) for n, s in self.surveys.items()
        )
        return {entry.name: replace(entry, source=self.local_roster.source) for entry in entries}

    def _is_given_up(self, old: Entry) -> bool:
        return is_named(old.name, self.given_up)

    def _left(self) -> list[Entry]:
        """Never one whose name the file gives to a host that this run has not seen: it may be that host."""
        return [
            e
            for e in self.local_roster.roster.having(LEFT)
            if e.name in self.seen or e.name not in self.names
        ]

    def _copies(self) -> dict[str, str | None]:
        """Under --limit the usual keepers may be left out. A host that changes anyway then stands in."""
        preparing, usual = self.variables["flodl_agenda"]["preparing"], anchors(self.cluster)[:COPIES]
        return {
            name: survey["roster"]
            for name, survey in self.surveys.items()
            if name in preparing
            or (
                survey["home"]["existing"] == survey["home"]["path"]
                and (name in usual or not self.is_limited)
            )
        }

    def _follow(self) -> dict[str, Any]:
        """Before any host changes, so that one which a failed run leaves half installed is on the roster."""
        rows = self._make_way()
        self.store({})
        for name in (name for name, survey in self.surveys.items() if survey["retiring"]):
            steps = OtherHost.to(self, name).call("retire", **self.site(name), state="kept")["steps"]
            rows.append({"host": name, "state": PRESENT, "steps": steps, "notes": []})
        text, copies = self.local_roster.roster.text(), list(self._copies().values())[:COPIES]
        return {**self.report(rows), "due": bool(self._left()) or any(copy != text for copy in copies)}

    def _successor(self, old: Entry) -> Entry | None:
        """The file's host that is to be installed on the same machine, under another name, home or user."""
        fresh = (new for name, new in self.seen.items() if not self.surveys[name]["installed"])
        same = (new for new in fresh if new.machine == old.machine and not keys_differ(new.marks, old.marks))
        return next(same, None)

    def _make_way(self) -> list[Row]:
        """The two would want the same ports, GPUs, mount point or units, so the old one goes first."""
        moves = {}
        for old in self._left():
            if (new := self._successor(old)) and not self._is_given_up(old):
                login = replace(new.login, user=old.login.user)  # its old alias may be gone
                moves[Departure(self, replace(old, login=login), self.local_roster.ways[new.key])] = new
        fatal = ("host-moved", "cluster-renamed")
        self.visit(list(moves), lambda old: self._require_idle(old, moves[old]), fatal)
        if stuck := next((move for move in moves if move.fault), None):
            cause = f"{moves[stuck].name} may still run this cluster {_place(stuck.entry)}: {stuck.fault}"
            fix = f"Undo the change and run `fdl-deploy down` first, or pass --forget {stuck.entry.name}."
            raise refuse("host-moved", cause, fix).on(moves[stuck].name)
        return self.visit(list(moves), self._move)

    def _require_idle(self, old: Departure, new: Entry) -> None:
        found = old.call("retire", state="seen")
        if self.force:
            return
        if old.entry.former and found["running"]:
            raise _renamed(self.cluster, old.entry.former).on(new.name)
        if found["training"] or found["serving"]:
            cause = f"{new.name} still runs this cluster {_place(old.entry)}."
            fix = f"Undo the change, or stop that with `fdl-deploy down --limit {new.name}` and deploy again."
            raise refuse("host-moved", cause, fix).on(new.name)

    def _move(self, old: Departure) -> Row:
        old.steps.append(f"retire what ran {_place(old.entry)}")
        old.retire()
        self.local_roster.roster.put(old.entry, RETIRED)
        return old.row(RETIRED)

    def _retire(self) -> list[Row]:
        left = [old for old in self._left() if self._is_given_up(old) or not self._successor(old)]
        rows = [self.forget(old) for old in self.departures(filter(self._is_given_up, left))]
        left = [old for old in left if not self._is_given_up(old)]
        if why := left and self._reason_to_wait():
            return rows + [{"host": old.name, "state": LEFT, "steps": [], "notes": [why]} for old in left]
        return rows + self.visit(self.departures(left), self._see_off)

    def _reason_to_wait(self) -> str | None:
        plan: Plan = self.variables["flodl_plan"]
        if self.is_limited or self.variables["flodl_agenda"]["dead"]:
            return "it has left the file; a run that covers every host retires it"
        if plan["until"] == "ready":
            unswitched = any(self.surveys[name]["agents"] for name in plan["switching"])
        else:
            serves = self.cluster.traits.serves
            asks = serves and plan["until"] == "joined" and not self._task.check_mode
            unswitched = asks and "token_ids" not in (self.fact(str(plan["witness"]), "flodl_answer") or {})
        return "it has left the file, and is retired once the others run without it" if unswitched else None

    def _see_off(self, old: Departure) -> Row | None:
        found = old.call("retire", state="seen")
        if found["place"] in [
            [new.machine, self.surveys[name]["home"]["path"]] for name, new in self.seen.items()
        ]:
            self.local_roster.roster.put(old.entry, GONE)  # a host of the file, with a new hostname
            return None
        if found["training"] and not self.force:
            old.call("retire", state="retiring")
            return old.row("retiring", "it stops when its job ends; a deploy after that withdraws its access")
        old.steps.append("retire it, as it has left the file")
        old.retire()
        self.local_roster.roster.put(old.entry, RETIRED)
        return old.row(RETIRED)


def _place(entry: Entry) -> str:
    name = f"{entry.name} of the cluster {entry.former}" if entry.former else entry.name
    return f"as {name}, for {entry.user} in {entry.home}"


def _renamed(cluster: Cluster, former: str) -> Refusal:
    cause = f"This file deployed the cluster {former}, which still runs. It now names {cluster.name}."
    fix = (
        f"To rename it, run `fdl-deploy down` first. To keep {former} as a second cluster, "
        "run `up` once on a copy of the file with the old settings."
    )
    return refuse("cluster-renamed", cause, fix)
