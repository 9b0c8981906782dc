"""Bounds work that only looks at a host, in threads of one child where it can.

A fork costs more than most checks, and a deploy with nothing to change has twenty. A thread that is stuck on
a dead mount keeps its process from ending, so the threads run in a child for which nobody waits.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Callable, Mapping, TypeVar

from .account import Account
from .isolate import Overdue, isolated, kill_child, read_line, reply_of, result_of, start_child

T = TypeVar("T")

BEAT = 0.25
SILENCE = 2.0  # a call that blocks with the interpreter's lock stops every thread
_in_threads: list[int] = []  # the pid of the process in which `bounded` starts threads


def bounded(
    work: Callable[[], T],
    *,
    timeout: float,
    account: Account | None = None,
    env: Mapping[str, str | None] | None = None,
) -> T:
    """As `isolated`, for work that leaves the process's own state alone."""
    if not (is_only_looking() and is_as_here(account, env or {})):
        return isolated(work, timeout=timeout, account=account, env=env)
    replies: list[str] = []
    thread = threading.Thread(target=lambda: replies.append(reply_of(work)), daemon=True)
    thread.start()
    thread.join(timeout)
    if not replies:
        raise Overdue
    result: T = result_of(replies[0])
    return result


def is_only_looking() -> bool:
    """Whether this is the child of `with_threads`, which changes nothing and lives for one call."""
    return os.getpid() in _in_threads


def is_as_here(account: Account | None, env: Mapping[str, str | None]) -> bool:
    """Whether this process has that user and those variables already."""
    is_set = all(os.environ.get(name) == value for name, value in env.items())
    return is_set and (account is None or account.is_current)


def with_threads(work: Callable[[], T]) -> T:
    """The result of `work`, from a child in which `bounded` starts threads. It must bound all its waits.

    If that child crashes or stands still, `work` runs again here, and then each check has its own process.
    """

    def beat(pipe: int) -> None:
        while True:
            time.sleep(BEAT)
            with writing:
                os.write(pipe, b" ")

    def answer(pipe: int) -> str:
        _in_threads.append(os.getpid())
        threading.Thread(target=beat, args=(pipe,), daemon=True).start()
        reply = reply_of(work)
        writing.acquire()
        return reply

    writing = threading.Lock()
    pid, reader = start_child(answer)
    try:
        line = read_line(reader, SILENCE, renewed=True)
    except Overdue:
        line = b""
    finally:
        os.close(reader)
        kill_child(pid)  # for the tools of checks that were given up
    result: T = result_of(line) if line.endswith(b"\n") else work()
    return result
