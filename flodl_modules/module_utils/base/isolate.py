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
from typing import Any, Callable, Mapping, NoReturn, TypeVar, cast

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
    env: Mapping[str, str] | None = None,
) -> T:
    """The result of `work`, which must be JSON. Its refusals are raised here.

    The child may lose the right to read our own code, so `work` must import nothing of ours late.
    """
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(reader)
        _answer(writer, work, account, env or {})
    os.close(writer)
    try:
        line = _read_line(reader, timeout)
    except BaseException:
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(pid, signal.SIGKILL)
        raise
    finally:
        os.close(reader)
    os.waitpid(pid, 0)
    if not line.endswith(b"\n"):
        raise refuse("killed", "A helper process was killed before it answered.", "Check the host's memory.")
    reply = json.loads(line)
    damaged_records.note(reply["damaged"])
    if "refusal" in reply:
        raise Refusal.from_json(reply["refusal"])
    return cast(T, reply["result"])


def _answer(
    writer: int, work: Callable[[], Any], account: Account | None, env: Mapping[str, str]
) -> NoReturn:
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):  # or ssh would wait for a child that never ends
            os.dup2(null, stream)
        try:
            if account and not account.is_current:
                account.assume()
                os.chdir("/")
            os.environ.update(env)
            reply = json.dumps({"result": work(), "damaged": damaged_records})
        except Exception as error:
            reply = json.dumps({"refusal": as_refusal(error).to_json(), "damaged": damaged_records})
        with os.fdopen(writer, "w") as pipe:
            pipe.write(reply + "\n")
    finally:
        os._exit(0)


def as_refusal(error: Exception) -> Refusal:
    """What to tell the user about the exception being handled."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OSError):
        return explain_os_error(error)
    cause = f"flodl-deploy failed unexpectedly: {type(error).__name__}: {error}"
    return refuse("internal-error", cause, "Please report it, with this log.", log=traceback.format_exc())


def _read_line(reader: int, timeout: float | None) -> bytes:
    deadline = None if timeout is None else time.monotonic() + timeout
    line = b""
    while not line.endswith(b"\n"):
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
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
