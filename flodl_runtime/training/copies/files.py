"""What the hosts' checkpoint folders hold, and which of their files make up one checkpoint. No I/O."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Version = str  # of one file: a `Stamp`, as text
Snapshot = dict[
    str, list[Version]
]  # by path; several where hosts have written different files under one name
CLEAN, BROKEN = "clean", "broken"  # how a host's ranks have ended
NEWEST = 2  # of a series of Trainer's or DCP's checkpoints, so many are copied
METADATA = ".metadata"

_TRAINERS = re.compile(r"(?:^|/)checkpoint-\d{1,30}(?=/)")
_NUMBERED = (
    _TRAINERS,
    re.compile(r"(?:checkpoint|ckpt|step|iter|epoch)[a-z]*[-_=]?\d{1,30}", re.I),
    re.compile(r"(?:^|/)\d{1,30}(?=/)"),
)
_LOG = re.compile(r"(?:^|[_.-])logs?(?:[_.-]|$)|tfevents|\.(?:out|err|jsonl|csv|wandb)$")


class Stamp(NamedTuple):
    size: int
    mtime: int
    mode: int
    origin: str  # the id of the folder in which it was written
    link: str  # a symbolic link's target

    def __str__(self) -> Version:
        return ":".join(map(str, self))

    @classmethod
    def of(cls, version: Version) -> Stamp:
        size, mtime, mode, origin, link = version.split(":", 4)
        return cls(int(size), int(mtime), int(mode), origin, link)


@dataclass
class View:
    """One host's folder at one moment."""

    folder: str  # its id
    files: dict[str, Version] = field(default_factory=dict)
    inherited: dict[str, Version] = field(default_factory=dict)  # those that are as the ranks found them
    gone: list[str] = field(default_factory=list)  # what the ranks found, and have deleted for all hosts
    unfinished: list[str] = field(default_factory=list)  # open for writing, or cut short
    shards: dict[str, list[str]] = field(default_factory=dict)  # the names in each of DCP's .metadata
    copies: dict[str, list[Version]] = field(default_factory=dict)
    open: dict[str, bool] = field(default_factory=dict)  # for writing, and whether it is cut short so far
    ended: str = ""
    state: dict[str, Any] = field(default_factory=dict)  # its stored record, where that was asked for

    def has(self, path: str, version: Version) -> bool:
        return self.files.get(path) == version or version in self.copies.get(path, ())


def group_of(path: str) -> str:
    """Files that only serve together: those of one numbered checkpoint, else those of one folder."""
    for pattern in _NUMBERED:
        if found := pattern.search(path):
            return path[: found.end()]
    return path[: path.rfind("/") + 1]


def series_of(group: str) -> tuple[str, int]:
    """Its name and its number, which is -1 for a plain folder."""
    name = group.rstrip("0123456789")
    return name, int(group[len(name) :] or -1)


def is_numbered(path: str) -> bool:
    return series_of(group_of(path))[1] >= 0


def is_log(path: str) -> bool:
    return bool(_LOG.search(posixpath.basename(path)))


def later_than(group: str, others: Collection[str]) -> list[str]:
    name, number = series_of(group)
    return [one for one in others if series_of(one)[0] == name and series_of(one)[1] > number >= 0]


def grouped(snapshot: Snapshot) -> dict[str, Snapshot]:
    groups: dict[str, Snapshot] = collections.defaultdict(dict)
    for path, versions in snapshot.items():
        groups[group_of(path)][path] = versions
    return dict(groups)


def merged(views: Sequence[View]) -> Snapshot:
    """What one shared folder would hold. A file that a rank wrote wins over one that the ranks found."""
    written: Snapshot = {}
    inherited: Snapshot = {}
    for view in views:
        for path, version in view.files.items():
            versions = (inherited if path in view.inherited else written).setdefault(path, [])
            if version not in versions:
                versions.append(version)
    gone = {path for view in views for path in view.gone}
    return {path: versions for path, versions in inherited.items() if path not in gone} | written


def is_whole(group: str, files: Snapshot, views: Sequence[View]) -> bool | None:
    """Whether a checkpoint of Trainer or of torch.distributed.checkpoint is complete. None for any other."""
    verdicts, names = [], {path[len(group) :] for path in files}
    if names and _TRAINERS.search(f"{group}/"):
        only_seeds = all(re.fullmatch(r"/rng_state_\d+\.pth", name) for name in names)
        if only_seeds or names & {"/training_args.bin", "/trainer_state.json"}:
            verdicts.append("/trainer_state.json" in names and "/checkpoint-is-incomplete.txt" not in names)
    listed = {path: shards for view in views for path, shards in view.shards.items() if path in files}
    for folder in {posixpath.dirname(path) for path in files if path.endswith(".distcp") or path in listed}:
        marker = posixpath.join(folder, METADATA)
        shards = [files.get(posixpath.join(folder, name)) for name in listed.get(marker, ())]
        verdicts.append(bool(shards) and all(one and _precedes(one[0], files[marker][0]) for one in shards))
    if not verdicts:
        return None
    return all(verdicts) and not any(path in files for view in views for path in view.unfinished)


def _precedes(shard: Version, marker: Version) -> bool:
    """False while a save writes over an older one. Only one host's times can be compared."""
    first, second = Stamp.of(shard), Stamp.of(marker)
    return first.origin != second.origin or first.mtime <= second.mtime


def is_known(group: str, files: Snapshot) -> bool:
    """Whether it is Trainer's or DCP's, so that its number is a step and not a rank."""
    return is_whole(group, files, ()) is not None


def newest(groups: dict[str, Snapshot]) -> Snapshot:
    known = [group for group, files in groups.items() if is_known(group, files)]
    old = {group for group in known if len(later_than(group, known)) >= NEWEST}
    return {path: one for group, files in groups.items() if group not in old for path, one in files.items()}


def available(files: Snapshot, views: Sequence[View]) -> Snapshot | None:
    """The versions that these hosts have. None if they have none of some file."""
    found = {
        path: [one for one in versions if any(view.has(path, one) for view in views)]
        for path, versions in files.items()
    }
    return found if all(found.values()) else None


def renamed_folders(views: Sequence[View]) -> dict[str, str]:
    """Where rank 0 has given DCP's folder its final name, and other hosts' shards lie under the old one."""
    paths, renamed = {path for view in views for path in view.files}, {}
    for view in views:
        for marker, shards in view.shards.items():
            new = posixpath.dirname(marker)
            missing = {name for name in shards if posixpath.join(new, name) not in paths}
            for old, name in map(posixpath.split, paths if missing else ()):
                alike = re.findall(r"\d+", old) == re.findall(r"\d+", new) != []
                if name in missing and alike and not any(one.startswith(f"{old}/") for one in view.files):
                    renamed[old] = new
    return renamed
