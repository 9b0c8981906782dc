"""For `down`: stops or purges what is on the roster, and is not where the file now says."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.action import plain
from ..plugin_utils.fleet.anchors import anchors
from ..plugin_utils.fleet.copies import RosterAction
from ..plugin_utils.fleet.departure import Departure, Row
from ..plugin_utils.fleet.keeper import COPIES
from ..plugin_utils.fleet.roster import GONE, LEFT, PRESENT, RETIRED, Entry

ARGUMENTS = {"state": {"type": "str", "choices": ["stopped", "purged"], "default": "stopped"}}


class ActionModule(RosterAction):
    def act(self) -> dict[str, Any]:
        state = plain(self.validate_argument_spec(ARGUMENTS)[1])["state"]
        if not self.has_file:
            return self.report([])
        roster, self.purge = self.book.roster, state == "purged"
        keepers = plain(self.variables.get("flodl_lock", {}).get("hosts")) or anchors(self.cluster)[:COPIES]
        found = {name: self.on_copy(name) for name in keepers}
        self.adopt({name: one.get("roster") for name, one in found.items()})
        roster.follow([], self.names)
        due = [entry for entry in roster if self._is_due(entry)]
        if due and self.is_limited:  # only what lies on the limit's own machines
            machines = {(found.get(name) or self.on_copy(name)).get("machine") for name in self.playing}
            due = [entry for entry in due if entry.machine in machines]
        rows = self.visit(self.departures(due), self._stop)
        if rows:
            self.store({name: one["roster"] for name, one in found.items() if one and name in self.playing})
        return self.report(rows)

    def _is_due(self, entry: Entry) -> bool:
        if entry.state == PRESENT and entry.name in self.playing:
            return self.has_moved(entry)
        return entry.state == LEFT or (entry.state == RETIRED and self.purge)

    def _stop(self, old: Departure) -> Row | None:
        entry = old.entry
        if entry.state == RETIRED and old.call("retire", state="seen")["running"]:
            self.book.roster.put(entry, GONE)  # another cluster of this name has it now
            return None
        if entry.name in self.names and not self.purge:  # it may be the very place that the file names
            old.call("teardown")
            return old.row("down")
        old.retire(purge=self.purge)
        self.book.roster.put(entry, GONE if self.purge else RETIRED)
        return old.row("purged" if self.purge else RETIRED)
