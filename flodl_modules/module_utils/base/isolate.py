"""Runs a function in a child process: as another user, or where it may block for ever.

A process stuck on a dead mount or driver cannot be killed, so the parent never waits for one.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import time
import traceback
from typing import Any, Callable, Mapping, TypeVar, cast

from .account import Account
from .files import explain_os_error
from .findings import Refusal, damaged_records, refuse

T = TypeVar("T")


class Overdue(Exception):
    """The child gave no answer in time and was abandoned."""


def isolated(
    work: Callable[[], T],
    *,
    timeout: float | None = None,
    account: Account | None = None,
    env: Mapping[str, str | None] | None = None,
) -> T:
    """The result of `work`, which must be JSON. Its refusals are raised here. None in `env` unsets a name.

    The child may lose the right to read our own code, so `work` must import nothing of ours late.
    """

    def in_child() -> T:
        if account and not account.is_current:
            account.assume()
            os.chdir("/")
        for name, value in (env or {}).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        return work()

    pid, reader = start_child(lambda _: reply_of(in_child))
    try:
        line = read_line(reader, timeout)
    except BaseException:
        kill_child(pid)
        raise
    finally:
        os.close(reader)
    os.waitpid(pid, 0)
    if not line.endswith(b"\n"):
        raise refuse("killed", "A helper process was killed before it answered.", "Check the host's memory.")
    return cast(T, result_of(line))


def start_child(answer: Callable[[int], str]) -> tuple[int, int]:
    """The pid of a child in a session of its own, and the pipe to which it writes what `answer` returns."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, reader
    try:
        os.close(reader)
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):  # or ssh would wait for a child that never ends
            os.dup2(null, stream)
        reply = answer(writer)
        with os.fdopen(writer, "w") as pipe:
            pipe.write(reply + "\n")
    finally:
        os._exit(0)


def kill_child(pid: int) -> None:
    """With the programs that it has started."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def reply_of(work: Callable[[], Any]) -> str:
    try:
        return json.dumps({"result": work(), "damaged": damaged_records})
    except Exception as error:
        return json.dumps({"refusal": as_refusal(error).to_json(), "damaged": damaged_records})


def result_of(reply: str | bytes) -> Any:
    found = json.loads(reply)
    damaged_records.note(found["damaged"])
    if "refusal" in found:
        raise Refusal.from_json(found["refusal"])
    return found["result"]


def as_refusal(error: Exception) -> Refusal:
    """What to tell the user about the exception being handled."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OSError):
        return explain_os_error(error)
    cause = f"flodl-deploy failed unexpectedly: {type(error).__name__}: {error}"
    return refuse("internal-error", cause, "Please report it, with this log.", log=traceback.format_exc())


def read_line(reader: int, timeout: float | None, *, renewed: bool = False) -> bytes:
    """With `renewed`, the timeout starts again at each byte."""
    since, line = time.monotonic(), b""
    while not line.endswith(b"\n"):
        since = time.monotonic() if renewed else since
        left = None if timeout is None else max(0.0, since + timeout - time.monotonic())
        if not select.select([reader], [], [], left)[0]:
            raise Overdue
        block = os.read(reader, 1 << 16)
        if not block:
            break
        line += block
    return line


def on_behalf(account: Account, work: Callable[[], T]) -> T:
    """Do `work` as the account, so that it owns what is written and a root-squashed home stays readable."""
    return work() if account.is_current else isolated(work, account=account)
