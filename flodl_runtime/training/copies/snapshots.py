"""Decides, while ranks train, which files are complete and are to be copied. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .files import (
    Snapshot,
    Stamp,
    Version,
    View,
    available,
    group_of,
    grouped,
    is_known,
    is_whole,
    later_than,
    merged,
    newest,
    series_of,
)
from .open_files import OpenFiles

QUIET = 3.0  # seconds in which no host has changed a checkpoint whose format says nothing of its end
RESTLESS = 3  # times that a file is rewritten with no such pause, after which none is waited for


class _Change(NamedTuple):
    versions: list[Version] | None
    at: float
    rewrites: int


class Snapshots:
    """Follows the hosts' folders through one cohort. Rank 0's host is the first of `views`."""

    def __init__(self) -> None:
        self.waiting: dict[str, float] = {}  # since when each group has been unfit to copy
        self.wants_look = False  # a checkpoint seems complete, but hosts are not seen at one instant
        self._missing: set[str] = set()  # on rank 0's host, at the last look
        self._open = OpenFiles(QUIET)
        self._changes: dict[str, _Change] = {}
        self._counts: dict[str, int] = {}  # the files of each group that this cohort has written
        self._first_had: dict[str, set[tuple[int, int]]] = {}
        self._first_saw: set[str] = set()
        self._strays: set[str] = set()  # at the last look

    def is_restless(self, path: str) -> bool:
        return path in self._changes and self._changes[path].rewrites >= RESTLESS

    def take(self, now: float, views: Sequence[View], kept: Snapshot, *, final: bool = False) -> Snapshot:
        """The snapshot that should follow `kept`. `final`: all ranks have ended in good order."""
        views = self._open.leave_out(now, views, kept)
        files = merged(views)
        unfinished = {path for view in views for path in view.unfinished if path in view.files}
        self._note_changes(now, files, kept, unfinished)
        live, old = grouped(files), grouped(kept)
        written = {group_of(path) for view in views for path in view.files if path not in view.inherited}
        self._counts |= {group: len(live[group]) for group in written if group not in old}
        ready, broken, self.wants_look = {}, set(), False
        for group, found in live.items():
            whole = is_whole(group, found, views)
            if whole is False:
                broken.add(group)
            elif not unfinished.intersection(found):
                quiet = all(self._is_quiet(now, path) for path in {*found, *old.get(group, ())})
                is_new = bool(whole) and group not in old and not later_than(group, old)
                seen_twice = all(self._changes[path].at < now for path in found)
                self.wants_look |= is_new and not seen_twice
                settled = (quiet or (is_new and seen_twice)) and not self._is_short(group, found)
                if final or settled or found == old.get(group):
                    ready[group] = found
        self.waiting = {
            group: self.waiting.get(group, now)
            for group in written - ready.keys()
            if not later_than(group, ready)
        }
        for group in old.keys() - ready.keys():
            rewritten = group in live and group not in broken
            # A script may delete its last checkpoint before the next is copied, or even begun.
            awaited = any(series_of(one)[0] == series_of(group)[0] for one in live)
            awaited |= not final and not all(self._is_quiet(now, path) for path in old[group])
            if (rewritten or (awaited and not later_than(group, ready))) and (
                still := available(old[group], views)
            ):
                ready[group] = still
        return newest(ready)

    def _note_changes(self, now: float, files: Snapshot, kept: Snapshot, unfinished: set[str]) -> None:
        changes = {}
        for path in {*files, *kept}:
            versions, last = files.get(path), self._changes.get(path)
            if last is None or path in unfinished:
                changes[path] = _Change(versions, now, 0)
            elif versions != last.versions:
                changes[path] = _Change(versions, now, last.rewrites + 1 if versions else 0)
            else:
                changes[path] = last if now - last.at < QUIET else last._replace(rewrites=0)
        self._changes = changes

    def _is_quiet(self, now: float, path: str) -> bool:
        return now - self._changes[path].at >= QUIET or self.is_restless(path)

    def _is_short(self, group: str, files: Snapshot) -> bool:
        """Whether the newest of a series has fewer files than the one before: a rank may be slow to write."""
        name, number = series_of(group)
        earlier = [one for one in self._counts if series_of(one)[0] == name and series_of(one)[1] < number]
        if not earlier or later_than(group, self._counts):
            return False
        return len(files) < self._counts[max(earlier, key=series_of)]

    def deleted(self, views: Sequence[View], kept: Snapshot) -> list[dict[str, Version]]:
        """What each host should delete, as the script has deleted it on another.

        That is our copies of such files, and the host's part of a checkpoint of Trainer or DCP that rank 0
        has removed for a later one. A checkpoint that rank 0 has only renamed keeps its parts.
        """
        first = grouped({path: [version] for path, version in views[0].files.items()})
        stamps = {group: {Stamp.of(one)[:2] for (one,) in files.values()} for group, files in first.items()}
        present, groups = set().union(*stamps.values()), grouped(kept)
        self._first_had |= {group: stamps[group] for group in first if is_known(group, first[group])}
        removed, missed = set(), self._missing
        self._missing = self._first_had.keys() - first.keys()
        for group in (missed & self._missing) - groups.keys():  # one look can miss a folder as it is renamed
            if later_than(group, groups) and not self._first_had.pop(group) & present:
                removed.add(group)
        strays, self._strays = self._strays, self._find_strays(views, first, groups)
        removed |= strays & self._strays
        gone = {path for view in views for path in view.gone if path not in kept}
        return [
            {
                path: version
                for path, version in view.files.items()
                if group_of(path) in removed or (path in gone and Stamp.of(version).origin != view.folder)
            }
            for view in views
        ]

    def _find_strays(
        self, views: Sequence[View], first: dict[str, Snapshot], kept: dict[str, Snapshot]
    ) -> set[str]:
        """Checkpoints whose part on rank 0's host came and went between two looks.

        There are none while that host has one of another series, which may be such a part under a new name.
        """
        self._first_saw |= first.keys()
        series = {series_of(group)[0] for group, files in first.items() if is_known(group, files)}
        inherited = {group_of(path) for view in views for path in view.inherited}
        return {
            group
            for group, files in grouped(merged(views)).items()
            if group not in self._first_saw and group not in inherited and group not in kept
            if series == {series_of(group)[0]}
            and is_whole(group, files, views) is False
            and later_than(group, kept)
        }
