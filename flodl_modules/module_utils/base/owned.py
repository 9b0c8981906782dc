"""Decides what we may overwrite or delete: only a file that we wrote and whose content is still the same.

A listing holds the digest of each file as it was written. Any other file stays, or is moved into a folder
named `saved`, whose files the report names. Nothing here follows a link or enters a mount.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import shutil
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, Iterator, Mapping

from .files import canonical, remove, sha256_file, staged, write_atomically
from .layout import FORMAT, read_stored
from .looks import side_by_side
from .mounts import mounts_below

Listing = Dict[str, str]  # each relative path's fingerprint, a folder before what it holds
LISTING = {str: str}  # its shape
FOLDER = "folder"
BY_NAME = "by name"  # in place of a fingerprint: a record, a lock, a key or unfinished work of ours
RECORD = ".flodl-written.json"  # the listing of a folder that is written once
PARTIAL = ".flodl-partial"  # a file that is being copied
SAVED = "saved"
MOST_NAMED = 20
REMOVERS = 16  # threads: an unlink may wait milliseconds for a disk or a server, and torch has 15,000 files
# A release's must never stay behind.
_SECRETS = dict.fromkeys(("token", "credentials.json", "certificate.json", "secrets.json"), BY_NAME)
_UNTOUCHED = "untouched since "
_DIGEST_LINE = re.compile(r"^\S+ SHA-256 ([0-9a-f]{64})( -->)?\n", re.MULTILINE)
_UNPACK_NS = 3600 * 10**9  # no archive took longer


def names(root: Path, under: str = "") -> Iterator[str]:
    """Every path below `root`, but for git's own and the folder's listing."""
    for entry in sorted(os.scandir(root / under), key=lambda entry: entry.name):
        if entry.name not in (".git", RECORD, PARTIAL):
            yield under + entry.name
            if entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # a job or a fetch has just removed it
                    yield from names(root, f"{under}{entry.name}/")


def is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def fingerprint(path: Path) -> str | None:
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return f"link {os.readlink(path)}"
        if stat.S_ISREG(mode):
            return f"{'program' if mode & stat.S_IXUSR else 'file'} {sha256_file(path)}"
    except (FileNotFoundError, NotADirectoryError):
        return None
    return FOLDER if stat.S_ISDIR(mode) else "special"


def listing_of(root: Path) -> Listing:
    return {name: fingerprint(root / name) or "" for name in names(root)}


def is_as_written(path: Path, written: str | None) -> bool:
    """`written` is the path's entry in a listing. A new mode does not make a file another."""
    try:
        if written is None or written == BY_NAME:
            return written == BY_NAME
        if written.startswith(_UNTOUCHED):
            return not is_folder(path) and path.lstat().st_ctime_ns <= int(written[len(_UNTOUCHED) :])
        found = fingerprint(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    return found is not None and _content(found) == _content(written)


def _content(fingerprint: str) -> str:
    return "file" + fingerprint[len("program") :] if fingerprint.startswith("program ") else fingerprint


def with_digest(text: str, comment: str = "# {}") -> str:
    """For a file in a folder that is not ours, which has no listing: its last line gives its digest."""
    return text + comment.format(f"SHA-256 {_sha256(text)}") + "\n"


def without_digest(text: str) -> str:
    return _DIGEST_LINE.sub("", text)


def matches_digest(text: str) -> bool | None:
    """None where the text has no such line."""
    line = _DIGEST_LINE.search(text)
    return line[1] == _sha256(without_digest(text)) if line else None


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def untouched_since(record: Path) -> str:
    """In place of a fingerprint, for a file that the first release listed in `record` without a digest.

    It goes by the inode's change time, which any write or rename moves and which no program can set back.
    """
    return f"{_UNTOUCHED}{record.lstat().st_mtime_ns}"


def listing_in(record: Path) -> Listing | None:
    """None where it is missing or damaged."""
    stored = read_stored(record, {"written": LISTING})
    return stored["written"] if stored else None


def under(prefix: str, listing: Mapping[str, str]) -> Listing:
    """A subfolder's listing as a part of its parent's."""
    return {prefix: FOLDER, **{f"{prefix}/{name}".rstrip("/"): written for name, written in listing.items()}}


def seal(folder: Path) -> None:
    """Record all that is in a folder that we have just filled."""
    write_atomically(folder / RECORD, canonical({"format": FORMAT, "written": listing_of(folder)}), 0o600)


def written_in(folder: Path) -> Listing:
    """The listing of a sealed folder: a release, an environment, a Python, a script's tree, a libtorch."""
    if folder.suffix == ".partial":  # one that was never finished
        return {"": BY_NAME}
    listing = listing_in(folder / RECORD)
    return {**(_unsealed(folder) if listing is None else listing), RECORD: BY_NAME, **_SECRETS}


def _unsealed(folder: Path) -> Listing:
    """From the marker that each kind of folder gets last. The first release wrote only that."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # a damaged marker
        if release := read_stored(folder / "seal.json"):
            files = {name: f"file {sha256}" for name, sha256 in release["files"].items()}
            links = [name for name in ("env", "env/bin/python") if (folder / name).is_symlink()]
            return {**files, **dict.fromkeys([*links, "seal.json"], BY_NAME)}
        for marker in ("flodl-env.json", ".flodl-stamps.json"):
            if record := read_stored(folder / marker):
                paths = [f"{parent}/{name}" for parent, files in record["stamps"].items() for name in files]
                paths += [name for name in names(folder) if (folder / name).is_symlink()]  # as to folders
                files = dict.fromkeys(map(os.path.normpath, paths), untouched_since(folder / marker))
                return {**files, marker: BY_NAME}
        if read_stored(receipt := folder / ".receipt.json"):  # it lists the libraries alone
            began = receipt.stat().st_mtime_ns - _UNPACK_NS  # an older file came in a folder that was moved
            paths = [name for name in names(folder) if (folder / name).lstat().st_ctime_ns > began]
            return {**dict.fromkeys(paths, untouched_since(receipt)), receipt.name: BY_NAME}
    return {}


@dataclass
class Remains:
    """What `take_back` has found: whether any file was ours, and what it had to leave."""

    any_ours: bool = False
    others: list[Path] = field(default_factory=list)  # the topmost paths that are not ours
    mounts: list[Path] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.others or self.mounts)


def take_back(root: Path, written: Mapping[str, str], start: str = "", *, check: bool) -> Remains:
    """Delete our files at and below `root/start`, Python's bytecode among them, and folders with no file."""
    root, start = Path(os.path.realpath(root.parent), root.name), "" if start == "." else start
    mounts, remains = set(mounts_below(root)), Remains()
    to_mounts = {parent for point in mounts for parent in point.parents}
    folders = {name for name, found in written.items() if found == FOLDER}
    folders.update(str(up) for one in set(map(os.path.dirname, written)) for up in Path(one, "any").parents)
    files: list[tuple[Path, str | None]] = []
    # A record outlives the files that it lists, so that an interrupted call can go on.
    last: list[tuple[Path, str]] = []

    def visit(name: str, known: str | None) -> None:
        path = root / name
        if path in mounts:
            remains.mounts.append(path)
        elif known == BY_NAME and path not in to_mounts:
            last.append((path, BY_NAME))
        elif not is_folder(path):
            files.append((path, known))
        elif (name or ".") in folders or path in to_mounts or _is_bytecode(path) or _has_no_file(path):
            with contextlib.suppress(FileNotFoundError):  # another host that shares it was quicker
                for child in (os.path.join(name, one) for one in sorted(os.listdir(path))):
                    visit(child, known if known == BY_NAME else written.get(child))
                last.append((path, FOLDER))
        else:
            remains.others.append(path)

    def take(path: Path, known: str | None) -> None:
        if _is_disposable(path) or is_as_written(path, known):
            remains.any_ours = True
            if not check:
                _unlink(path)
        elif os.path.lexists(path):
            remains.others.append(path)

    if root / start in mounts or os.path.lexists(root / start):
        visit(start, written.get(start))
    side_by_side([functools.partial(take, *file) for file in files], 1 if check else REMOVERS)
    remains.others.sort()
    staying = {parent for path in (*remains.others, *remains.mounts) for parent in path.parents}
    last = [(path, kind) for path, kind in last if path not in staying]
    remains.any_ours |= bool(last)
    for path, kind in [] if check else last:
        if kind == BY_NAME:
            remove(path)
        else:
            with contextlib.suppress(OSError):  # a program has written there meanwhile
                path.rmdir()
    return remains


def _is_disposable(file: Path) -> bool:
    return file.name == PARTIAL or (file.suffix == ".pyc" and file.parent.name == "__pycache__")


def _is_bytecode(folder: Path) -> bool:
    return folder.name == "__pycache__" and os.access(folder, os.R_OK | os.X_OK)


def _has_no_file(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return all(one.is_dir(follow_symlinks=False) and _has_no_file(Path(one)) for one in entries)
    except (FileNotFoundError, PermissionError) as error:
        return isinstance(error, FileNotFoundError)


def _unlink(file: Path) -> None:
    try:
        file.unlink(missing_ok=True)
    except PermissionError:  # some tools make their folders read-only
        file.parent.chmod(0o700)
        file.unlink()


def set_aside(path: Path, saved: Path) -> Path:
    """Move it to saved/TIME/PATH, where PATH starts beside `saved`. Returns its new place."""
    real, base = Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(saved.parent))
    relative = real.relative_to(base if base in real.parents else real.anchor)
    saved.mkdir(mode=0o700, parents=True, exist_ok=True)
    for batch in _free_names(saved, ""):
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            if not any((batch / parent).is_symlink() for parent in relative.parents):
                (batch / relative).parent.mkdir(parents=True, exist_ok=True)
                if not os.path.lexists(batch / relative):
                    break
    shutil.move(str(path), str(batch / relative))
    return batch / relative


def name_beside(path: Path) -> Path:
    """A free name for a file that is set aside in its own folder: NAME.saved-TIME."""
    return next(one for one in _free_names(path.parent, f"{path.name}.{SAVED}-") if not os.path.lexists(one))


def _free_names(folder: Path, prefix: str) -> Iterator[Path]:
    now = time.strftime("%Y%m%d-%H%M%S")
    return (folder / f"{prefix}{now}{f'-{count}' if count else ''}" for count in itertools.count())


def named_in(saved: Path) -> list[str]:
    """For a report: the files that were set aside there, the latest first."""

    def files() -> Iterator[str]:
        for batch in sorted(saved.glob("*"), reverse=True):
            for parent, folders, found in os.walk(batch):
                links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
                yield from (os.path.join(parent, name) for name in sorted(found + links))

    named = list(itertools.islice(files(), MOST_NAMED + 1))
    return named[:MOST_NAMED] + [f"more in {saved}"] * (len(named) > MOST_NAMED)


def clear(folder: Path, saved: Path, written: Mapping[str, str] | None = None, start: str = "") -> list[Path]:
    """Empty `folder/start`, by default all of a sealed one. Returns where it has put what was not ours."""
    written = written_in(folder) if written is None else written
    moved = [set_aside(path, saved) for path in take_back(folder, written, start, check=False).others]
    if moved:
        take_back(folder, written, start, check=False)
    return moved


@contextlib.contextmanager
def sealed(target: Path, saved: Path) -> Iterator[Path]:
    """As `staged`, for a folder that is written once. What was not ours in an older one is set aside."""
    with staged(target) as partial:
        yield partial
        seal(partial)
        for path in take_back(target, written_in(target), check=True).others:
            set_aside(path, saved)
