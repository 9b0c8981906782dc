"""Finds the ranks among a job's processes, whatever launched them, and reads their counters and stacks."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from flodl_modules.module_utils.agent.rank_hook import MOST_FRAMES, MOST_THREADS, address, peer_of
from flodl_modules.module_utils.base.looks import numbers, read
from flodl_modules.module_utils.base.processes import all_processes

from ..protocol import Message

ANSWER_WAIT, PY_SPY_WAIT = 2.0, 10.0
_IN_COLLECTIVE = re.compile(r"torch/distributed/(distributed_c10d|rendezvous)\.py$")
_IN_SERVER = re.compile(r"/(asyncio|uvloop|uvicorn|aiohttp|tornado|grpc)/|/socketserver\.py$")

Stack = tuple[tuple[str, int, str], ...]  # file, line and function, innermost first


class Usage(NamedTuple):
    """Of some processes and of their children that have ended."""

    cpu: float = 0.0  # seconds
    read: int = 0  # bytes
    written: int = 0


UNUSED = Usage()


@dataclass(frozen=True)
class RankSample:
    """Counters are totals since the process began. `pid` is the process that runs the rank's Python."""

    rank: int
    pid: int
    declared: bool = True  # by RANK and LOCAL_RANK, as a launcher for training does
    stopped: bool = False
    usage: Usage = UNUSED  # with its children
    written: int = 0  # by that process alone
    writes: int = 0  # system calls of its main thread
    wakes: int = 0  # of its main thread
    asleep: bool = False  # its main thread is in `sleep`
    on_disk: bool = False  # a process of it waits for a disk or a file server
    stack: Stack | None = None  # of its main thread; None if it did not answer
    counts: tuple[tuple[int, int], ...] = ()  # for each process group, collectives enqueued and completed
    pending: bool = False
    traffic: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by connection: received, and sent

    @property
    def waits(self) -> bool:
        """Whether it waits for other ranks."""
        return self.pending or bool(self.stack and _IN_COLLECTIVE.search(self.stack[0][0]))


@dataclass(frozen=True)
class HostSample:
    ranks: list[RankSample]
    others: Usage = UNUSED  # the launcher, and whatever else is of no rank
    serves: bool = False  # a process waits for requests
    flushed: int = 0  # bytes that the whole machine has written back
    threads: Mapping[int, list[Message]] = field(default_factory=dict)  # by pid, of those that answered


def sample(root: int, name: str) -> HostSample:
    """Of the processes below `root`. `name` is that of their hooks' sockets."""
    stats = {int(one.name): read(one / "stat").rpartition(")")[2].split() for one in all_processes()}
    children: dict[int, list[int]] = collections.defaultdict(list)
    for pid, stat in stats.items():
        if stat and stat[0] != "Z":
            children[int(stat[1])].append(pid)

    def family(pid: int) -> list[int]:
        found = [pid]
        for one in found:
            found += children[one]
        return found

    answers = _ask(name, family(root)[1:])
    ranks, others, queue = [], [], list(children[root])
    for pid in queue:
        declared = _declared_rank(pid)
        if declared is None and "rank" not in answers.get(pid, {}):
            others.append(pid)
            queue += children[pid]
            continue
        members = family(pid)
        leads = [one for one in members if "rank" in answers.get(one, {})]
        if len({answers[one]["rank"] for one in leads}) > 1 and pid not in leads:  # it launches ranks itself
            others.append(pid)
            queue += children[pid]
            continue
        lead = (leads or [one for one in members if _is_python(one)] or members)[0]
        rank = _rank_sample(lead, declared, {one: stats[one] for one in members}, answers.get(lead))
        traffic = {
            name: own for one in members for name, own in answers.get(one, {}).get("traffic", {}).items()
        }
        ranks.append(replace(rank, traffic=traffic))
    threads = {pid: answer["threads"] for pid, answer in answers.items()}
    stacks = [_stack(thread) for pid in others for thread in threads.get(pid, ())]
    stacks += [rank.stack for rank in ranks if rank.stack and not rank.waits]
    return HostSample(
        sorted(ranks, key=lambda one: one.rank),
        _usage({pid: stats[pid] for pid in others}),
        any(_IN_SERVER.search(frame[0]) for stack in stacks for frame in stack),
        numbers(read(Path("/proc/vmstat"))).get("nr_written", 0) * os.sysconf("SC_PAGESIZE"),
        threads,
    )


def handles_sigterm(pid: int) -> bool:
    caught = re.search(r"^SigCgt:\s*(\w+)", read(Path(f"/proc/{pid}/status")), re.M)
    return bool(caught and int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)


def _declared_rank(pid: int) -> int | None:
    variables = dict(one.partition("=")[::2] for one in read(Path(f"/proc/{pid}/environ")).split("\0"))
    rank = variables.get("RANK", "")
    return int(rank) if "LOCAL_RANK" in variables and re.fullmatch("[0-9]{1,9}", rank) else None


def _is_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(os.readlink(f"/proc/{pid}/exe")).name.startswith("python")
    return False


def _stack(thread: Message) -> Stack:
    return tuple((file, line, function) for file, line, function in thread["frames"])


def _rank_sample(
    pid: int, declared: int | None, stats: Mapping[int, list[str]], answer: Message | None
) -> RankSample:
    main, said = Path(f"/proc/{pid}/task/{pid}"), answer or {}
    return RankSample(
        rank=said["rank"] if declared is None else declared,
        pid=pid,
        declared=declared is not None,
        stopped=stats[pid][0] == "T",
        usage=_usage(stats),
        written=_usage({pid: stats[pid]}).written,
        writes=numbers(read(main / "io")).get("syscw", 0),
        wakes=numbers(read(main / "status")).get("voluntary_ctxt_switches", 0),
        asleep="nanosleep" in read(main / "wchan"),
        on_disk=any(state == "D" for one in stats for state in _thread_states(one)),
        stack=_stack(answer["threads"][0]) if answer else None,
        counts=tuple((enqueued, completed) for enqueued, completed in said.get("counts", ())),
        pending=said.get("pending", False),
    )


def _thread_states(pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            yield read(Path(f"/proc/{pid}/task/{task}/stat")).rpartition(") ")[2][:1]


def _usage(stats: Mapping[int, list[str]]) -> Usage:
    """`stats` has each process's /proc/PID/stat from the state on. A mapped file is read by page faults."""
    ticks = faults = 0
    io: collections.Counter[str] = collections.Counter()
    for pid, stat in stats.items():
        faults, ticks = faults + sum(map(int, stat[9:11])), ticks + sum(map(int, stat[11:15]))
        io.update(numbers(read(Path(f"/proc/{pid}/io"))))
    return Usage(
        ticks / os.sysconf("SC_CLK_TCK"),
        io["rchar"] + io["read_bytes"] + faults * os.sysconf("SC_PAGESIZE"),
        io["wchar"] + io["write_bytes"],
    )


def _ask(name: str, pids: Iterable[int]) -> dict[int, Message]:
    """The answers of their hooks. One that is stopped, or in a call that keeps Python's lock, gives none."""
    answers, asked = {}, {}
    for pid in pids:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if connection.connect_ex(address(name, pid)) == 0 and peer_of(connection) == pid:
            asked[pid] = connection
        else:
            connection.close()
    deadline = time.monotonic() + ANSWER_WAIT
    for pid, connection in asked.items():
        connection.settimeout(max(deadline - time.monotonic(), 0.01))
        with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError, ValueError):
            answers[pid] = json.load(stream)
    return answers


def spy(pid: int) -> tuple[list[Message], str]:
    """A process's threads as py-spy reads them from its memory, without pausing it. Or why it cannot."""
    command = [
        str(Path(sys.executable).with_name("py-spy")),
        "dump",
        "--json",
        "--nonblocking",
        f"--pid={pid}",
    ]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PY_SPY_WAIT)
        if done.returncode:
            said = (done.stderr or done.stdout).decode(errors="replace").strip().partition("\n")[0]
            return [], f"py-spy cannot read it: {said[:200]}"
        found = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return [], f"py-spy has failed: {getattr(error, 'strerror', None) or type(error).__name__}"
    threads = [
        {
            "name": one["thread_name"] or "Thread",
            "frames": [(at["filename"], at["line"], at["name"]) for at in one["frames"][:MOST_FRAMES]],
        }
        for one in reversed(found)  # Python lists its newest thread first
        if not any(at["filename"].endswith("hook/sitecustomize.py") for at in one["frames"])
    ]
    for thread in threads[:1]:
        thread["name"] = "MainThread"
    return threads[:MOST_THREADS], ""
