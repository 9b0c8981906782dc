"""The controller's list of its last runs, and the log that it keeps of each."""

from __future__ import annotations

import contextlib
import json
import re
import signal
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

from flodl_modules.module_utils.base.files import digest, remove, size_of, write_json
from flodl_modules.module_utils.base.layout import FORMAT, NUMBER, has_shape, optional, read_stored

from ..protocol import Message, printable
from .run import TrainingRun

RUNS_KEPT = 20
SEGMENT_BYTES, SEGMENTS = 16 << 20, 4
READ_BYTES = 256 << 10  # more than any line
RUNNING, REPLACED, CANCELLED = "running", "replaced", "cancelled"
_SEGMENT = re.compile(r"(\d{15})\.jsonl")


class PastRun(TypedDict):
    run: int
    id: str
    outcome: str  # running, done, failed, cancelled, or replaced by the next run before it had ended
    exit: int | None  # as a shell would give it; None while it runs
    cause: str
    began: float
    adopted: bool  # it had begun before an upgrade or a move of the controller, so `began` is too late
    ended: float | None
    hosts: list[str]  # all that took part, in the order in which they first did
    source: str
    args: list[str]
    folder: str  # HOST:PATH


_PAST_RUN = {"run": int, "exit": (int, None), "began": NUMBER, "hosts": [str], "args": [str]}
_PAST_RUN |= optional(ended=(NUMBER, None))
_STORED = {"runs": [_PAST_RUN | dict.fromkeys(("id", "outcome", "cause", "source", "folder"), str)]}


class RunLog:
    """Lines of JSON in files that are named by the position of their first byte.

    Of a long log, the first file and the last few stay. Each begins with a line that gives the format.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _starts(self) -> list[int]:
        names = (_SEGMENT.fullmatch(file.name) for file in self._folder.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def _file(self, start: int) -> Path:
        return self._folder / f"{start:015}.jsonl"

    def append(self, lines: Iterable[Message]) -> None:
        """A full disk must not end a job, so it is passed over."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            starts = self._starts() or [0]
            if (size := size_of(self._file(starts[-1]))) >= SEGMENT_BYTES:
                starts.append(starts[-1] + size)
                for start in starts[1 : 1 - SEGMENTS]:
                    remove(self._file(start))
            with self._file(starts[-1]).open("ab") as stream:
                heading = [] if stream.tell() else [{"format": FORMAT}]
                # A line break comes first, in case a crash has cut the last line short.
                stream.write("\n".join(["", *map(json.dumps, [*heading, *lines]), ""]).encode())

    def read(self, position: int) -> tuple[list[Message], int]:
        """Some lines from there on, and the position after them, which is the same at the log's end."""
        start = next((one for one in self._starts() if one + size_of(self._file(one)) > position), None)
        if start is None:
            return [], position
        if start > position:
            return [own_line(f"{(start - position) >> 20} MiB of this log were not kept.")], start
        with self._file(start).open("rb") as stream:
            stream.seek(position - start)
            data = stream.read(READ_BYTES)
        data = data[: data.rfind(b"\n") + 1] or data
        lines = []
        for text in filter(None, data.split(b"\n")):
            with contextlib.suppress(ValueError):
                lines.append(json.loads(text))
        return [line for line in lines if has_shape(line, {"text": str})], position + len(data)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            for start in self._starts():
                remove(self._file(start))
            self._folder.rmdir()


def own_line(text: str) -> Message:
    """A line of the controller's, which has no host."""
    return {"at": time.time(), "host": None, "rank": None, "text": text}


class History:
    def __init__(self, state_dir: Path) -> None:
        self._file, self._logs = state_dir / "history.json", state_dir.parent / "logs/runs"
        stored = read_stored(self._file, _STORED, entries="runs") or {}
        self.runs: list[PastRun] = stored.get("runs", [])  # oldest first
        self._stored = digest(self.runs)
        self._heard: dict[str, tuple[str, int]] = {}  # each host's process, and the last line of it

    def find(self, key: str, value: object) -> PastRun | None:
        return next((one for one in reversed(self.runs) if dict(one)[key] == value), None)

    def log_of(self, run: PastRun) -> RunLog:
        return RunLog(self._logs / f"{run['run']}-{digest(run['id'])[:8]}")

    def note(self, run: TrainingRun, statuses: Sequence[int]) -> None:
        """Bring the list up to date. `statuses` are those with which the hosts' launchers last ended."""
        for past in self.runs:
            if past["outcome"] == RUNNING and past["id"] != run.terms.id:
                _end(past, REPLACED, 1, f"Run {run.number} has taken its place.")
        if run.terms.id:
            entry = self.find("id", run.terms.id) or self._add(run)
            entry["hosts"] = list(dict.fromkeys([*entry["hosts"], *(peer.host for peer in run.cohort)]))
            if entry["outcome"] == RUNNING and not run.is_under_way and run.terms.cancelled:
                _end(entry, CANCELLED, -signal.SIGTERM, "")
            elif entry["outcome"] == RUNNING and not run.is_under_way:
                status = 0 if run.phase == "done" else run.failed_with() or next(filter(None, statuses), 1)
                _end(entry, run.phase, status, run.error.cause if run.error else "")
        self._store()

    def _add(self, run: TrainingRun) -> PastRun:
        entry: PastRun = {
            "run": run.number,
            "id": run.terms.id,
            "outcome": RUNNING,
            "exit": None,
            "cause": "",
            "began": time.time(),
            "adopted": run.terms.id != run.forming,
            "ended": None,
            "hosts": [],
            "source": "",
            "args": [],
            "folder": "",
        }
        self.runs.append(entry)
        while len(self.runs) > RUNS_KEPT:
            self.log_of(self.runs.pop(0)).remove()
        return entry

    def hear_job(self, host: str, message: Message) -> None:
        """What a host runs. The first to say so stands for all."""
        run = self.find("id", message["run"])
        if run and not run["folder"]:
            run["source"], run["args"] = printable(message["source"], 500), list(map(str, message["args"]))
            run["folder"] = f"{host}:{printable(message['folder'], 1000)}"
            self._store()

    def hear_output(self, host: str, instance: str, message: Message) -> int:
        """Log the lines that are new: a host that dials again repeats some. Returns the last one's number."""
        known, last = self._heard.get(host, (instance, 0))
        rows: list[Any] = [row for row in message["lines"] if known != instance or row[0] > last]
        if run := self.find("id", message["run"]):
            self.log_of(run).append(
                {
                    "at": float(at),
                    "host": host,
                    "rank": None if rank is None else int(rank),
                    "text": str(text),
                }
                for _, at, rank, text in rows
            )
        if rows:
            self._heard[host] = instance, int(rows[-1][0])
        return int(message["lines"][-1][0])

    def _store(self) -> None:
        with contextlib.suppress(OSError):
            if digest(self.runs) != self._stored:
                write_json(self._file, {"format": FORMAT, "runs": self.runs}, 0o600)
                self._stored = digest(self.runs)


def _end(run: PastRun, outcome: str, status: int, cause: str) -> None:
    run["outcome"], run["cause"], run["ended"] = outcome, cause, time.time()
    run["exit"] = 128 - status if status < 0 else status
