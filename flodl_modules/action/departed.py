"""For `down`: stops or purges what is on the roster, and is not where the file now says."""

from __future__ import annotations

from typing import Any

from flodl_deploy.fleet.keeper import COPIES
from flodl_deploy.fleet.roster import GONE, LEFT, PRESENT, RETIRED, Entry, anchors
from flodl_modules.module_utils.base.findings import Finding
from flodl_modules.plugin_utils.action import plain
from flodl_modules.plugin_utils.fleet.copies import RosterAction, is_named
from flodl_modules.plugin_utils.fleet.departure import Departure, Row

ARGUMENTS = {
    "state": {"type": "str", "choices": ["stopped", "purged"], "default": "stopped"},
    "forget": {"type": "list", "elements": "str", "default": []},
}


class ActionModule(RosterAction):
    def act(self) -> dict[str, Any]:
        given = plain(self.validate_argument_spec(ARGUMENTS)[1])
        if not self.has_file:
            return self.report([])
        roster, self.purge = self.local_roster.roster, given["state"] == "purged"
        keepers = plain(self.variables.get("flodl_lock", {}).get("hosts")) or anchors(self.cluster)[:COPIES]
        found = {name: self.on_copy(name) for name in keepers}
        self.adopt(found)
        roster.follow([], self.names)
        rows = self._forget(given["forget"], found)
        due = [entry for entry in roster if self._is_due(entry)]
        if due and self.is_limited:  # only what lies on the limit's own machines
            machines = {(found.get(name) or self.on_copy(name)).get("machine") for name in self.playing}
            due = [entry for entry in due if entry.machine in machines]
        departures = self.departures(due)
        moved = [old for old in departures if old.entry.name in self.playing and self._is_recorded(old.entry)]
        rows += self.visit(departures, self._stop)
        if rows:
            self.store({name: one["roster"] for name, one in found.items() if one and name in self.playing})
        return {
            **self.report(rows),
            "expected": {name: [entry.identity for entry in self.recorded(name)] for name in self.playing},
            "unstopped": {old.entry.name: _unstopped(old).to_json() for old in moved if old.fault},
        }

    def _is_recorded(self, entry: Entry) -> bool:
        return entry in self.recorded(entry.name)

    def _forget(self, patterns: list[str], found: dict[str, dict[str, Any]]) -> list[Row]:
        """Give up on the hosts of these names that have left, and on the machines that others were."""
        asked = {
            name: found.get(name) or self.on_copy(name) for name in self.playing if is_named(name, patterns)
        }
        replaced = [entry for name, seen in asked.items() if seen for entry in self.disputed(name, seen)]
        replaced += [
            e for name in asked for e in self.recorded(name) if e not in replaced and self.has_moved(e)
        ]
        self.check_forgettable(patterns, (entry.name for entry in replaced))
        left = [entry for entry in self.local_roster.roster.having(LEFT) if is_named(entry.name, patterns)]
        return [self.forget(old) for old in self.departures([*replaced, *left])]

    def _is_due(self, entry: Entry) -> bool:
        if entry.state == PRESENT and entry.name in self.playing:
            return self.has_moved(entry)
        return entry.state == LEFT or (entry.state == RETIRED and self.purge)

    def _stop(self, old: Departure) -> Row | None:
        entry = old.entry
        if entry.state == RETIRED and old.call("retire", state="seen")["running"]:
            self.local_roster.roster.put(entry, GONE)  # another cluster of this name has it now
            return None
        if entry.former:
            old.notes.append(
                f"this is the cluster {entry.former}, which this file deployed before its name was edited"
            )
        if entry.name in self.names and not self.purge:  # it may be the very place that the file names
            old.call("teardown")
            return old.row("down")
        old.retire(purge=self.purge)
        self.local_roster.roster.put(entry, GONE if self.purge else RETIRED)
        return old.row("purged" if self.purge else RETIRED)


def _unstopped(old: Departure) -> Finding:
    entry = old.entry
    cause = f"The cluster {old.cluster_name} of {entry.user} in {entry.home} was not stopped: {old.fault}"
    fix = f"Put the file back as it was for the deploy. If that is gone for good, pass --forget {entry.name}."
    return Finding("still-running", cause, fix)
