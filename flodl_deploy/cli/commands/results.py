"""`stacks` and `pull`: where a run's ranks are, and what they have written."""

from __future__ import annotations

import errno
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.client import Client, Download
from flodl_modules.module_utils.base.findings import Refusal, gb
from flodl_modules.module_utils.base.layout import path_name
from flodl_modules.module_utils.base.runs import no_such_run

from ...config import Cluster
from ..common import (
    EnvOption,
    FileOption,
    JsonOption,
    RunOption,
    harmless,
    note,
    print_json,
    print_lines,
    progress,
)
from ..controller import controller_client, load_deployed
from ..destination import Destination, InTheWay, Stamp
from ..stored import ask_stored, is_down

BATCH_CHARS = 40_000  # of names in one question, which has to fit a message
TELL_EVERY = 10.0

Ask = Callable[[str, dict[str, Any]], AbstractContextManager[Download]]  # a host, and a question for it


def require_runs(cluster: Cluster, what: str) -> None:
    if not cluster.traits.has_runs:
        raise typer.BadParameter(f"{what} is for the workload torch, and this file's is {cluster.workload}.")


def stacks(file: FileOption = None, env: EnvOption = None, json_output: JsonOption = False) -> None:
    """Show the Python stacks of a PyTorch run's ranks. It does not pause them."""
    cluster = load_deployed(file, env)
    require_runs(cluster, "`stacks`")
    with controller_client(cluster, asks=True) as client, client.download("/stacks") as reply:
        found = reply.object()
    text = found.pop("text")
    if json_output:
        print_json(found)
    else:
        print_lines(text or "The launcher has started no rank yet.")
    for host in found["missing"]:
        note(f"{host} has not answered.")
    raise typer.Exit(int(bool(found["missing"])))


def pull(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It gets a folder for each host.")],
    run: RunOption = None,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
) -> None:
    """Bring back the files that a PyTorch run has written. Run it again to resume, or to get what is new."""
    cluster = load_deployed(file, env)
    require_runs(cluster, "`pull`")
    with controller_client(cluster, asks=True) as client:
        runs, ask = _runs_and_way(cluster, client)
        entry = next((one for one in reversed(runs) if run in (None, one["run"])), None)
        if entry is None:
            raise no_such_run(run or None, runs)
        destination, shared = Destination(folder, entry["id"], entry["run"]), set[str]()
        with destination.opened():
            results = [_Pull(ask, destination, host, entry["id"]).all(shared) for host in entry["hosts"]]
    if json_output:
        print_json({"run": entry["run"], "hosts": list(map(asdict, results))})
    for one in () if json_output else results:
        print(f"{one.host}: {one.pulled} file(s) pulled, {gb(one.bytes)}; {one.unchanged} already here")
        for text in [
            *(f"{name}: left out, as it is not a regular file" for name in one.skipped),
            *one.faults,
        ]:
            print(f"  {harmless(text)}")
    raise typer.Exit(int(any(one.faults for one in results)))


def _runs_and_way(cluster: Cluster, client: Client) -> tuple[list[dict[str, Any]], Ask]:
    """The last runs, and how to ask a host: through the controller, or through SSH if that is down."""
    try:
        runs = client.state().get("history", [])
    except Refusal as refusal:
        if not is_down(refusal):
            raise
        with ask_stored(cluster, None, {"for": "history"}) as reply:
            return reply.object()["history"], functools.partial(ask_stored, cluster)
    return runs, lambda host, question: client.download("/question", {"host": host, "question": question})


@dataclass
class _Result:
    host: str
    pulled: int = 0
    bytes: int = 0  # that were sent this time
    unchanged: int = 0
    skipped: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


class _Pull:
    """One host's files."""

    def __init__(self, ask: Ask, destination: Destination, host: str, run: str) -> None:
        self._ask_host, self._destination, self._run = ask, destination, run
        self._result, self._prefix = _Result(host), f"{path_name(host)}/"
        self._told_at = time.monotonic()

    def all(self, shared: set[str]) -> _Result:
        """`shared` has the ids of the shared folders that another host has given, and gains this one's."""
        try:
            folders, wanted = self._list(shared)
            for batch in _batches(wanted):
                with self._ask("contents", files=batch) as reply:
                    for name, _, _ in batch:
                        self._receive(name, reply)
            shared |= folders
        except Refusal as refusal:
            self._result.faults += [f"{one.cause} {one.fix}" for one in refusal.findings]
            self._result.faults += refusal.log.splitlines()[-1:]
        return self._result

    def _ask(self, what: str, **fields: Any) -> AbstractContextManager[Download]:
        return self._ask_host(self._result.host, {"for": what, "run": self._run, **fields})

    def _list(self, shared: set[str]) -> tuple[set[str], list[tuple[str, Stamp, int]]]:
        folders, wanted, result = set(), [], self._result
        with self._ask("listing", have=sorted(shared)) as reply:
            while not (row := reply.object()).get("done"):
                if "folder" in row:
                    folders |= {row["shared"]} - {None}
                elif "skipped" in row:
                    result.skipped.append(row["name"])
                elif "fault" in row:
                    result.faults.append(f"{row['name']}: {row['fault']}")
                else:
                    try:
                        if self._destination.has(local := self._prefix + row["name"], row["stamp"]):
                            result.unchanged += 1
                        else:
                            wanted.append(
                                (row["name"], row["stamp"], self._destination.length(local, row["stamp"]))
                            )
                    except (InTheWay, OSError) as error:
                        self._fault(row["name"], error)
        return folders, wanted

    def _receive(self, name: str, reply: Download) -> None:
        head, local, result = reply.object(), self._prefix + name, self._result
        if "fault" in head:
            result.faults.append(f"{name}: {head['fault']}")
            return
        with self._destination.open(local, head["stamp"], head["offset"]) as stream:
            for block in reply.blocks(head["stamp"][0] - head["offset"]):
                result.bytes += stream.write(block)
                if time.monotonic() > self._told_at + TELL_EVERY:
                    self._told_at = time.monotonic()
                    progress(f"{result.host}: {gb(result.bytes)} so far, now {harmless(name)}")
            stream.flush()
            os.fsync(stream.fileno())
        if not reply.object()["same"]:
            self._destination.discard(local)
            result.faults.append(f"{name}: it changed while it was copied; pull again")
            return
        try:
            self._destination.finish(local, head["stamp"], head["mode"])
            result.pulled += 1
        except (InTheWay, OSError) as error:
            self._fault(name, error)

    def _fault(self, name: str, error: Exception) -> None:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise error
        self._result.faults.append(f"{name}: {getattr(error, 'strerror', None) or error}")


def _batches(wanted: list[tuple[str, Stamp, int]]) -> Iterator[list[tuple[str, Stamp, int]]]:
    start = size = 0
    for index, one in enumerate(wanted):
        size += 2 * len(ascii(one))
        if size > BATCH_CHARS and index > start:
            yield wanted[start:index]
            start, size = index, 2 * len(ascii(one))
    if wanted:
        yield wanted[start:]
