"""What rank 0's host has all hosts do: restore the checkpoint, and then copy each new one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import Refusal

from ...protocol import Message
from .files import BROKEN, CLEAN, Snapshot, Stamp, Version, View, grouped, renamed_folders, series_of
from .peers import Peers
from .restoring import changes_for, resume_from
from .snapshots import Snapshots

INTERVAL, AFTER_FAULT = 1.0, 5.0
LONG_WAIT = 600.0  # for a checkpoint to be complete, after which the log says so
AT_ONCE = 64


class Leader:
    def __init__(self, peers: Peers, hosts: int, say: Callable[[str], None]) -> None:
        self.fault = ""  # why nothing is being copied, for as long as that lasts
        self._peers, self._hosts, self._say = peers, hosts, say
        self._snapshots, self._serial = Snapshots(), 0
        self._kept: Snapshot = {}
        self._is_held = False  # whether two hosts have a copy of each file of `_kept`
        self._said: set[str] = set()
        self._look_took = 0.0

    def restore(self, run: str, cohort: str) -> None:
        views = self._look(state=True)
        self._serial = max(time.time_ns(), *(view.state.get("serial", 0) for view in views))
        self._kept = snapshot = resume_from(views, run)
        changes = [changes_for(view, snapshot) for view in views]
        if any(wanted for wanted, _ in changes):
            self._say(f"Bringing {_named(snapshot)} to every host.")
        self._all(
            {"do": "fetch", "files": [(*one, _holder(views, host, *one)) for one in wanted.items()]}
            for host, (wanted, _) in enumerate(changes)
        )
        state = {**self._record(snapshot), "run": run, "cohort": cohort, "hosts": self._hosts}
        self._all(
            {"do": "place", "files": wanted, "unwanted": unwanted, "state": state}
            for wanted, unwanted in changes
        )

    def follow(self, ended: threading.Event) -> None:
        """Until the ranks have ended and, if they did so in good order, their last files are copied."""
        faults = 0
        while True:
            has_ended, pause = ended.is_set(), INTERVAL
            try:
                views = self._look()
                final = all(view.ended == CLEAN for view in views)
                if any(view.ended == BROKEN for view in views) or (self._copy(views, final=final) and final):
                    break
                faults, pause, self.fault = 0, 0.1 if self._snapshots.wants_look else pause, ""
            except Refusal as refusal:
                faults, pause, code = faults + 1, AFTER_FAULT, refusal.findings[0].code
                if code != "checkpoint-peer-silent" or faults > 2:  # a lost host is the controller's news
                    self.fault = f"No checkpoint is being copied. {refusal}"
                    self._say_once(code, self.fault)
                if has_ended:
                    break
            if has_ended:
                time.sleep(0.2)
            ended.wait(max(pause, min(5 * self._look_took, 30)))
        with contextlib.suppress(Refusal):
            self._all([{"do": "finish"}] * self._hosts)

    def _copy(self, views: Sequence[View], *, final: bool) -> bool:
        """False if the script has changed a file meanwhile."""
        wanted = self._snapshots.take(now := time.monotonic(), views, self._kept, final=final)
        for group in (group for group, since in self._snapshots.waiting.items() if now - since > LONG_WAIT):
            why = f"A file in it is still open, changing or missing after {LONG_WAIT / 60:g} minutes."
            self._say_once(group, f"{group or 'The top of the checkpoint folder'} is not copied. {why}")
        if wanted != self._kept or not self._is_held:
            self._all([{"do": "record", "state": self._record(wanted)}] * self._hosts)
            if not self._hold(views, wanted):
                return False
            new = {path: one for path, one in wanted.items() if path not in self._kept}
            self._kept, self._is_held = wanted, True
            self._all([{"do": "record", "state": self._record(wanted)}] * self._hosts)
            if new and self._hosts > 1:
                self._say(f"A second host has {_named(new)}.")
            self._said &= self._snapshots.waiting.keys()
        if any(deleted := self._snapshots.deleted(views, self._kept)):
            self._all({"do": "delete", "files": files} for files in deleted)
        return True

    def _hold(self, views: Sequence[View], wanted: Snapshot) -> bool:
        """Each file's host copies it, as the script may write over it. The next host copies that copy."""
        shares: list[list[tuple[str, Version, int]]] = [[] for _ in views]
        origins = {view.folder: host for host, view in enumerate(views)}
        for path, versions in wanted.items():
            for version in versions:
                host = _holder(views, origins.get(Stamp.of(version).origin, 0), path, version)
                shares[host].append((path, version, host))
        changed = {
            path for paths in self._all({"do": "hold", "files": one} for one in shares) for path in paths
        }
        if not all(map(self._snapshots.is_restless, changed)):
            return False
        for path in changed:  # such as a file of metrics that each step rewrites
            del wanted[path]
            wanted |= {path: self._kept[path]} if path in self._kept else {}
        shares = [[one for one in share if one[0] not in changed] for share in shares]
        return not any(self._all({"do": "hold", "files": shares[host - 1]} for host in range(self._hosts)))

    def _look(self, *, state: bool = False) -> list[View]:
        started, requests = time.monotonic(), [{"do": "look", "state": state}] * self._hosts
        views = [View(**one) for one in self._all(requests)]
        self._look_took = time.monotonic() - started
        if folders := renamed_folders(views):
            self._all([{"do": "rename", "folders": folders}] * self._hosts)
            views = [View(**one) for one in self._all(requests)]
        return views

    def _record(self, wanted: Snapshot) -> Message:
        """`kept` is on two hosts. `wanted` is complete too, and serves if its files are all at hand."""
        self._serial += 1
        return {"serial": self._serial, "kept": self._kept, "wanted": wanted}

    def _all(self, requests: Iterable[Message]) -> list[Any]:
        """One request for each host. All have answered when this returns or raises."""
        with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as pool:
            calls = [pool.submit(self._peers.call, host, **one) for host, one in enumerate(requests)]
        return [call.result() for call in calls]

    def _say_once(self, key: str, text: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self._say(text)


def _holder(views: Sequence[View], nearest: int, path: str, version: Version) -> int:
    hosts = (host % len(views) for host in range(nearest, nearest + len(views)))
    return next(host for host in hosts if views[host].has(path, version))


def _named(snapshot: Snapshot) -> str:
    groups = grouped(snapshot)
    return some([name for one in sorted(groups, key=series_of) for name in ([one] if one else groups[one])])
