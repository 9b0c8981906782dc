"""Lists and reads the files that a run has written on this host, for `fdl-deploy pull`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from flodl_modules.module_utils.agent.job import Job
from flodl_modules.module_utils.base.files import write_json
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.isolate import as_refusal
from flodl_modules.module_utils.base.layout import FORMAT, TEXT_OR_NONE, Layout, read_stored
from flodl_modules.module_utils.base.mounts import mounts_below, unless_hung
from flodl_modules.module_utils.script.workspace import Workspace

from ..protocol import Message
from .history import RUNS_KEPT

BLOCK, DEEPEST = 1 << 20, 100
FOLDER_WAIT, STILL_HERE = 10.0, 2.0
_FOLDER = {"path": str, "since": int, "shared": TEXT_OR_NONE}


class Outputs:
    """A run has written the files of its folders that changed between its start and the next run's."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._file = layout, layout.state / "outputs.json"

    def _runs(self) -> list[Message]:
        stored = read_stored(self._file, {"runs": [{"id": str, "folders": {str: _FOLDER}}]}, entries="runs")
        return list(stored["runs"]) if stored else []

    def begin(self, run: str, job: Job) -> None:
        """Before its ranks start, each time that they do."""
        runs, offer = self._runs(), job.offer
        if not runs or runs[-1]["id"] != run:
            runs = [*runs, {"id": run, "folders": {}}][-RUNS_KEPT:]
        root = Workspace(offer.store, job.version).root
        copy = None if root in job.script.parents else job.script.parent  # it may write beside itself
        wanted = {"run": root, "checkpoints": offer.checkpoint_path, "copy": copy}
        folders = runs[-1]["folders"]
        if new := [name for name, path in wanted.items() if path and name not in folders]:
            for name in new:
                shared = offer.checkpoint_id if name == "checkpoints" else None
                folders[name] = {**_mark(Path(str(wanted[name]))), "shared": shared}
            folders["run"]["ours"] = bool(offer.record.script.tree)
            with contextlib.suppress(OSError):  # a full disk must not end a job
                write_json(self._file, {"format": FORMAT, "runs": runs}, 0o600)

    def _folders(self, run: str) -> dict[str, Message]:
        """Each with `until`, if a later run has used it."""
        runs = self._runs()
        index = next((index for index, one in enumerate(runs) if one["id"] == run), None)
        if index is None:
            fix = f"Copy what you need from {self._layout.root}/script/run, or from the script's own folder."
            raise refuse("no-such-run", "This host has no record of that run.", fix)
        later = [folder for one in runs[index + 1 :] for folder in one["folders"].values()]
        return {
            name: {**one, "until": next((two["since"] for two in later if two["path"] == one["path"]), None)}
            for name, one in runs[index]["folders"].items()
        }

    def answer(self, question: Message, program: Mapping[str, str]) -> Iterator[bytes]:
        if question["for"] == "contents":  # amid a file's bytes, a refusal would pass for more of them
            yield from self.contents(question["run"], question["files"])
            return
        try:
            yield from self._listing(question["run"], question["have"], program)
        except (Refusal, OSError) as error:
            yield line({"refusal": as_refusal(error).to_json()})

    def _listing(self, run: str, have: Collection[str], program: Mapping[str, str]) -> Iterator[bytes]:
        """A line for each folder and then each of its files. `have` are ids of shared folders to leave out.

        `program` has the digests of what a deploy delivered, which is no output while it is unchanged.
        """
        folders, spoke = self._folders(run), time.monotonic()
        home = self._layout.flodl_home.resolve()
        for name, folder in folders.items():
            if folder["shared"] in have:
                continue
            root, until = Path(folder["path"]), folder["until"]
            yield line({"folder": name, "shared": folder["shared"]})
            others = [Path(one["path"]) for one in folders.values()]
            if root in others[: list(folders).index(name)]:
                continue
            skipped = {*mounts_below(root), *others, home / "clusters", home / "cache"}
            # A script that lies in a home folder has ~/.ssh and ~/.cache beside it.
            hidden = ".flodl" if folder.get("ours", True) else "."
            for path, found in _walk(root, skipped, hidden):
                if isinstance(found, str):
                    yield line({"name": f"{name}/{path}", "fault": found})
                elif found.st_ctime_ns >= folder["since"] and not (until and found.st_mtime_ns >= until):
                    if not stat.S_ISREG(found.st_mode):
                        yield line({"name": f"{name}/{path}", "skipped": True})
                    elif not (name == "run" and _has_digest(root, path, program.get(path))):
                        yield line({"name": f"{name}/{path}", **_described(found)})
                if time.monotonic() > spoke + STILL_HERE:
                    spoke = time.monotonic()
                    yield b"\n"
        yield line({"done": True})

    def contents(self, run: str, wanted: Sequence[tuple[str, Any, int]]) -> Iterator[bytes]:
        """`wanted` has each file's name, and the stamp and length of the part that the asker has.

        For each there is a line that describes it, its bytes from `offset` on, and a line that says whether
        it stayed the same meanwhile. Or there is one line with a fault.
        """
        folders = self._folders(run)
        for name, stamp, length in wanted:
            folder, _, path = name.partition("/")
            try:
                stream = _open_below(Path(folders[folder]["path"]), path)
            except OSError as error:
                yield line({"fault": error.strerror})
                continue
            with stream:
                described = _described(os.fstat(stream.fileno()))
                size = described["stamp"][0]
                offset = length if stamp == described["stamp"] and length <= size else 0
                yield line({**described, "offset": offset})
                stream.seek(offset)
                for at in range(offset, size, BLOCK):  # it may have been cut short since
                    yield stream.read(min(BLOCK, size - at)).ljust(min(BLOCK, size - at), b"\0")
                yield line({"same": _described(os.fstat(stream.fileno())) == described})


def line(value: Message) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _mark(folder: Path) -> Message:
    """Where it really is, and the time by its own file system's clock, which may be a server's."""

    def ask() -> Message:
        with tempfile.TemporaryFile(dir=folder, prefix=".flodl-") as file:
            return {"path": os.path.realpath(folder), "since": os.fstat(file.fileno()).st_ctime_ns}

    try:
        return dict(unless_hung(ask, folder, "The folder", FOLDER_WAIT))
    except (Refusal, OSError):
        return {"path": str(folder), "since": time.time_ns() - 10**9}


def _described(found: os.stat_result) -> Message:
    return {"stamp": [found.st_size, found.st_mtime_ns], "mode": stat.S_IMODE(found.st_mode) & 0o777}


def _walk(
    root: Path, skipped: Collection[Path], hidden: str, under: str = ""
) -> Iterator[tuple[str, os.stat_result | str]]:
    """All but folders, each with its status or with why it cannot be read. No link is followed."""
    try:
        with os.scandir(root / under) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            yield under, str(error.strerror)
        return
    for entry in entries:
        if (
            entry.name == "__pycache__"
            or Path(entry.path) in skipped
            or (not under and entry.name.startswith(hidden))
        ):
            continue
        if not entry.is_dir(follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError):
                yield under + entry.name, entry.stat(follow_symlinks=False)
        elif under.count("/") >= DEEPEST:
            yield under + entry.name, f"It lies over {DEEPEST} folders deep"
        else:
            yield from _walk(root, skipped, hidden, f"{under}{entry.name}/")


def _open_below(root: Path, path: str) -> IO[bytes]:
    """A regular file, by a way that has no link, not even one that has appeared since it was listed."""
    handle = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in path.split("/"):
            if part in ("", ".", ".."):
                raise OSError(0, "It is outside the run's folders")
            parent, handle = handle, os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=handle)
            os.close(parent)
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(0, "It is not a regular file")
        return open(os.dup(handle), "rb")
    finally:
        os.close(handle)


def _has_digest(root: Path, path: str, digest: str | None) -> bool:
    if digest:
        with contextlib.suppress(OSError), _open_below(root, path) as stream:
            hasher = hashlib.sha256()
            while block := stream.read(BLOCK):
                hasher.update(block)
            return hasher.hexdigest() == digest
    return False
