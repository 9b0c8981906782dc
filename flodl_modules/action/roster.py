"""Keeps the roster in step with the file during a deploy, and retires the hosts that have left it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..module_utils.findings import refuse
from ..plugin_utils.action import plain
from ..plugin_utils.fleet.anchors import anchors
from ..plugin_utils.fleet.copies import RosterAction
from ..plugin_utils.fleet.departure import Departure, Row
from ..plugin_utils.fleet.entries import entry_of, way_of
from ..plugin_utils.fleet.errand import Errand
from ..plugin_utils.fleet.keeper import COPIES
from ..plugin_utils.fleet.roster import GONE, LEFT, PRESENT, RETIRED, Entry

ARGUMENTS = {
    "step": {"type": "str", "required": True, "choices": ["follow", "retire"]},
    "force": {"type": "bool", "default": False},
    "forget": {"type": "list", "elements": "str", "default": []},
}


class ActionModule(RosterAction):
    def act(self) -> dict[str, Any]:
        given = plain(self.validate_argument_spec(ARGUMENTS)[1])
        self.force, self.forget, first = given["force"], given["forget"], given["step"] == "follow"
        self.adopt({name: survey["roster"] for name, survey in self.surveys.items()}, quietly=not first)
        self.book.roster.follow(self.seen.values(), self.names)
        for name, entry in self.seen.items():
            self.book.ways[entry.key] = way_of(self.cluster, self.member(name), self.playing[name])
        if first:
            return self._follow()
        rows = self._retire()
        self.store(self._copies())
        return self.report(rows)

    @cached_property
    def surveys(self) -> dict[str, Mapping[str, Any]]:
        return {name: theirs["flodl_survey"] for name, theirs in self.playing.items()}

    @cached_property
    def seen(self) -> dict[str, Entry]:
        return {
            name: entry_of(self.cluster, self.member(name), self.playing[name], survey)
            for name, survey in self.surveys.items()
        }

    def _left(self) -> list[Entry]:
        """Never one whose name the file gives to a host that this run has not seen: it may be that host."""
        return [e for e in self.book.roster.having(LEFT) if e.name in self.seen or e.name not in self.names]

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
        self._check_forgettable()
        try:
            rows = self._make_way()
        finally:
            self.store({})
        for name in (name for name, survey in self.surveys.items() if survey["retiring"]):
            steps = Errand.to(self, name).call("retire", **self.site(name), state="kept")["steps"]
            rows.append({"host": name, "state": PRESENT, "steps": steps, "notes": []})
        text, copies = self.book.roster.text(), list(self._copies().values())[:COPIES]
        return {**self.report(rows), "due": bool(self._left()) or any(copy != text for copy in copies)}

    def _check_forgettable(self) -> None:
        former = {entry.name for entry in self.book.roster.having(LEFT, RETIRED, GONE)}
        if unknown := sorted(set(self.forget) - former):
            left = ", ".join(entry.name for entry in self._left())
            fix = f"Name one of {left}." if left else "Take the host out of the file first."
            cause = f"{unknown[0]} is not a host that has left {self.cluster.path}."
            raise refuse("not-in-cluster", cause, fix, permanent=True)

    def _heir(self, old: Entry) -> Entry | None:
        """The file's host that is to be installed on the same machine, with a new name, home or user."""
        fresh = (new for name, new in self.seen.items() if not self.surveys[name]["installed"])
        return next((new for new in fresh if new.machine == old.machine), None)

    def _make_way(self) -> list[Row]:
        """The two would want the same ports, GPUs, mount point or units, so the old one goes first."""
        moves = {}
        for old in self._left():
            if (new := self._heir(old)) and old.name not in self.forget:
                login = replace(new.login, user=old.login.user)  # its old alias may be gone
                moves[Departure(self, replace(old, login=login), self.book.ways[new.key])] = new
        return self.visit(list(moves), lambda old: self._move(old, moves[old]), fatal=("host-moved",))

    def _move(self, old: Departure, new: Entry) -> Row:
        found, was = old.call("retire", state="seen"), old.entry
        before = f"as {was.name}, for {was.user} in {was.home}"
        if (found["training"] or found["serving"]) and not self.force:
            cause = f"{new.name} still runs this cluster {before}."
            fix = f"Undo the change, or stop that with `fdl-deploy down --limit {new.name}` and deploy again."
            raise refuse("host-moved", cause, fix)
        old.steps.append(f"retire what ran {before}")
        old.retire()
        self.book.roster.put(was, RETIRED)
        return old.row(RETIRED)

    def _retire(self) -> list[Row]:
        left = [old for old in self._left() if old.name in self.forget or not self._heir(old)]
        rows = [self._abandon(old) for old in self.departures(e for e in left if e.name in self.forget)]
        left = [old for old in left if old.name not in self.forget]
        if why := left and self._reason_to_wait():
            return rows + [{"host": old.name, "state": LEFT, "steps": [], "notes": [why]} for old in left]
        return rows + self.visit(self.departures(left), self._see_off)

    def _reason_to_wait(self) -> str | None:
        plan = self.variables["flodl_plan"]
        if self.is_limited or self.variables["flodl_agenda"]["dead"]:
            return "it has left the file; a run that covers every host retires it"
        if plan["until"] == "ready":
            unswitched = any(self.surveys[name]["agents"] for name in plan["switching"])
        else:
            asks = plan["workload"] == "pipeline" and plan["until"] == "joined" and not self._task.check_mode
            unswitched = asks and "token_ids" not in (self.fact(plan["witness"], "flodl_answer") or {})
        return "it has left the file, and is retired once the others run without it" if unswitched else None

    def _see_off(self, old: Departure) -> Row | None:
        found = old.call("retire", state="seen")
        if found["place"] in [
            [new.machine, self.surveys[name]["home"]["path"]] for name, new in self.seen.items()
        ]:
            self.book.roster.put(old.entry, GONE)  # a host of the file, reinstalled or with a new hostname
            return None
        if found["training"] and not self.force:
            old.call("retire", state="retiring")
            return old.row("retiring", "it stops when its job ends; a deploy after that withdraws its access")
        old.steps.append("retire it, as it has left the file")
        old.retire()
        self.book.roster.put(old.entry, RETIRED)
        return old.row(RETIRED)

    def _abandon(self, old: Departure) -> Row:
        old.steps.append("forget it")
        if old.entry.name not in self.names:  # or the lines would be its successor's
            old.abandon()
        self.book.roster.put(old.entry, GONE)
        return old.row("forgotten", "it keeps the token: change that if the machine may come back")
