"""Decides what every host's folder must hold before a cohort's ranks start. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import refuse

from .files import (
    CLEAN,
    METADATA,
    Snapshot,
    Stamp,
    Version,
    View,
    available,
    group_of,
    grouped,
    is_known,
    is_numbered,
    is_whole,
    later_than,
    merged,
    newest,
    series_of,
)


def resume_from(views: Sequence[View], run: str) -> Snapshot:
    """The folders as they are if the last cohort is here and ended in good order, else its last snapshot."""
    last = max((view.state for view in views), key=lambda state: state.get("serial", 0))
    members = [view for view in views if view.state.get("cohort") == last.get("cohort")]
    live = grouped(merged(members))
    whole = {group: is_whole(group, files, members) for group, files in live.items()}
    orderly = len(members) == last.get("hosts") and all(one.state.get("ended") == CLEAN for one in members)
    if orderly or not last:
        groups = {group: files for group, files in live.items() if whole[group] is not False}
        for group, files in grouped(last.get("kept", {})).items():  # a save that broke off over the last one
            if whole.get(group) is False and series_of(group)[1] < 0 and (old := available(files, views)):
                groups[group] = old
        return newest(groups)
    groups = grouped(available(last["wanted"], views) or last["kept"])
    for group in sorted(live.keys() - groups.keys(), key=series_of):
        earlier = [one for one in groups if later_than(one, [group])]
        before = max(earlier, key=series_of, default=group)
        if whole[group] and _kinds(groups.get(before, {})) <= _kinds(live[group]):
            groups[group] = live[group]
    cut_short = {path for view in members for path in view.unfinished if view.open.get(path, True)}
    for group, files in live.items():  # with no earlier version to go back to, the script keeps what it has
        if series_of(group)[1] < 0 and (whole[group] is not False or group in groups):
            for path in files.keys() - cut_short:
                if not path.endswith((".distcp", METADATA)):
                    groups.setdefault(group, {}).setdefault(path, files[path])
    for view in members:
        _follow_user(view, groups, last["kept"])
    found = {group: available(files, views) for group, files in groups.items()}
    complete = {group: files for group, files in found.items() if files}
    lost = [group for group in found if found[group] is None and not later_than(group, complete)]
    if lost and last["run"] == run:
        cause = f"Parts of {some(sorted(one or '.' for one in lost))} are only on hosts that are away."
        raise refuse("checkpoint-away", cause, "Bring one of them back. A new run would go on without those.")
    return newest(complete)


def _kinds(files: Snapshot) -> set[str]:
    return {re.sub(r"_?\d+", "", path) for path in files}


def _follow_user(view: View, groups: dict[str, Snapshot], kept: Snapshot) -> None:
    """Apply what has been added and deleted since the ranks ended. After a power cut, only an emptying."""
    left = view.state.get("left")
    if left is None:
        own = {path: None for path, one in kept.items() if Stamp.of(one[0]).origin == view.folder}
        left = view.files or own
    for path in left.keys() - view.files.keys():
        if is_numbered(path) and not any(group_of(one) == group_of(path) for one in view.files):
            groups.pop(group_of(path), None)
        groups.get(group_of(path), {}).pop(path, None)
    for path, version in view.files.items():
        if left.get(path) != version:
            groups.setdefault(group_of(path), {})[path] = [version]


def changes_for(view: View, snapshot: Snapshot) -> tuple[dict[str, Version], list[str]]:
    """The files that a host must get, and those of its own that the script must not find."""
    wanted = {}
    for path, versions in snapshot.items():
        if view.files.get(path) not in versions:
            wanted[path] = next((one for one in versions if Stamp.of(one).origin == view.folder), versions[0])
    groups, unwanted = grouped(snapshot), [path for path in wanted if path in view.files]
    extra = {path: [version] for path, version in view.files.items() if path not in snapshot}
    for group, files in grouped(extra).items():
        later = [one for one in later_than(group, groups) if is_known(one, groups[one])]
        is_unrelated = not view.state and series_of(group)[1] < 0 and not is_known(group, files)
        if not (later or is_unrelated):
            unwanted += files
    return wanted, unwanted
