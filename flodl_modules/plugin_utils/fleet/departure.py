"""What the control node does about one host that is on the roster and no longer in the file."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ansible.utils.display import Display

from flodl_deploy.access.lines import comment_of, left_behind
from flodl_deploy.config.values import names_loopback
from flodl_deploy.fleet.roster import Entry

from ...action.access_grant import grant
from ...module_utils.base.findings import WARNING, Finding
from ...module_utils.base.looks import quoted
from ...module_utils.base.remote import Purpose, Remote
from ..action import ClusterAction
from ..deadline import deadline
from ..recipe import ends_of, inventory_host
from .entries import settings_for
from .other_host import OtherHost

CONNECT_WAIT = 4  # seconds. The next run asks again, so a slow host loses little.
LOOK_WAIT = 60.0
WORK_WAIT = 600.0

Row = dict[str, Any]


class Departure:
    def __init__(self, action: ClusterAction, entry: Entry, way: Mapping[str, Any]) -> None:
        self.action, self.entry, self.cluster = action, entry, action.cluster
        self._settings = settings_for(self.cluster, entry, way)
        self.host = OtherHost.to(action, entry.name, self._settings)
        self.cluster_name = entry.former or self.cluster.name
        self.steps: list[str] = []
        self.notes: list[str] = []
        self.fault: str | None = None  # why it could not be seen to

    def connect(self) -> subprocess.Popen[str] | None:
        """Start a login, so that any number of dead hosts take one short wait together."""
        brief = OtherHost.to(
            self.action, self.entry.name, {**self._settings, "ansible_ssh_timeout": CONNECT_WAIT}
        )
        command, null = brief.command(["true"]), subprocess.DEVNULL
        return (
            subprocess.Popen(command, stdin=null, stdout=null, stderr=subprocess.PIPE, errors="replace")
            if command
            else None
        )

    def call(self, module: str, **arguments: Any) -> dict[str, Any]:
        entry = self.entry
        others = [] if entry.former else [host.name for host in self.cluster.hosts if host.name != entry.name]
        site = {"cluster": self.cluster_name, "host": entry.name, "home": entry.home, "user": entry.user}
        with deadline(LOOK_WAIT if arguments.get("state") == "seen" else WORK_WAIT, entry.name):
            result = self.host.call(module, **site, others=others, expect=[entry.identity], **arguments)
        self.host.warn(result)
        self.steps += [step for step in result.get("steps", ()) if step not in self.steps]
        self.notes += result.get("stays", ())
        return result

    def retire(self, *, purge: bool = False) -> None:
        lines = self.call("retire", state="retired")["far_lines"]
        self._withdraw(ends_of(self.action, lines, self.cluster_name, self.entry.name))
        if purge:
            self.call("teardown", purge=True)

    def abandon(self) -> None:
        """Its keys are not known, so its lines are found by their comment."""
        lines = {f" {comment_of(self.cluster_name, self.entry.name, one)}": "" for one in get_args(Purpose)}
        ends = [end for end in self.entry.ends if not names_loopback(end.host)]
        vias = [inventory_host(self.action, Remote(end.host, end.user, end.port)) for end in ends]
        self._withdraw(
            [{**vars(end), "via": via, "lines": lines} for end, via in zip(ends, vias, strict=True)]
        )

    def _withdraw(self, ends: Sequence[Mapping[str, Any]]) -> None:
        for end in ends:
            via = end["via"] and not names_loopback(end["host"]) and OtherHost.to(self.action, end["via"])
            host = via or self.host
            result = grant(host, self.cluster, {**end, "via": host.name if end["via"] else None})
            if result["changed"]:
                self.steps.append(f"withdraw its keys at {end['user']}@{end['host']}")
            if result["failure"]:
                Display().warning(f"{self.entry.name}: {left_behind({**result, 'item': end})}")

    def forget(self, *, succeeded: bool) -> Row:
        """`succeeded` says that the file has a host of this name, whose lines at far ends must stay."""
        self.steps.append("forget the machine that it was" if succeeded else "forget it")
        if not succeeded:
            self.abandon()
        note = "keeps the token: change that if the machine may come back"
        return self.row("forgotten", f"its earlier machine {note}" if succeeded else f"it {note}")

    def left_running(self, why: str) -> Finding:
        name = self.entry.name
        moved = f"as deployed for {self.entry.user} in {self.entry.home}" if self.cluster.host(name) else None
        cause = f"{name} {moved or 'has left the file and'} may still run its services: {quoted(why)}"
        fix = f"The next run tries again. If it is gone for good, run `fdl-deploy up --forget {name}`."
        return Finding("host-not-retired", cause, fix, WARNING)

    def row(self, state: str, *notes: str) -> Row:
        return {"host": self.entry.name, "state": state, "steps": self.steps, "notes": [*notes, *self.notes]}


def unreachable(departures: Sequence[Departure]) -> dict[Departure, str]:
    """Those that let nobody log in, each with what ssh said."""
    found = {}
    for departure, login in [(one, one.connect()) for one in departures]:
        if login is None:
            continue
        try:
            if login.wait(3 * CONNECT_WAIT) and login.stderr:
                found[departure] = login.stderr.read().strip().rpartition("\n")[2] or "ssh failed"
        except subprocess.TimeoutExpired:
            login.kill()
            found[departure] = "it runs no command"
    return found
