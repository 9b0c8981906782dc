"""A bound on a call to a host, whatever its connection's settings."""

from __future__ import annotations

import contextlib
import contextvars
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from ..module_utils.base.files import explain_os_error
from ..module_utils.base.findings import Refusal, refuse
from ..module_utils.base.looks import side_by_side

T = TypeVar("T")


class _Expired(BaseException):
    """Not an Exception, which Ansible's ssh plugin would catch and retry."""


@contextlib.contextmanager
def deadline(seconds: float, host: str) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _Expired

    handler = signal.signal(signal.SIGALRM, expire)
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _Expired:
        _end_children()
        raise _overdue(host, seconds) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)


def each_within(
    seconds: float, calls: Mapping[str, Callable[[], T]], *, width: int | None = None, host: str | None = None
) -> dict[str, T | Refusal]:
    """Each call's result or refusal, `width` at a time. A call's key names its host, unless `host` does."""
    names, width = list(calls), width or max(1, len(calls))
    ended: dict[str, T | Refusal] = {}

    def make(name: str, end: float) -> None:
        try:
            result: T | Refusal = calls[name]()
        except Refusal as refusal:
            result = refusal
        except OSError as error:
            result = explain_os_error(error)
        if time.monotonic() < end:  # or it has only seen its ssh being ended
            ended[name] = result

    for start in range(0, len(names), width):
        group, end = names[start : start + width], time.monotonic() + seconds
        with contextlib.suppress(Refusal), deadline(seconds, "a host"):
            side_by_side([partial(contextvars.copy_context().run, make, name, end) for name in group], width)
    return {name: ended.get(name, _overdue(host or name, seconds)) for name in names}


def _overdue(host: str, seconds: float) -> Refusal:
    cause = f"Cannot reach {host}: it gave no answer to a command in {seconds:.0f} s."
    fix = "Check its network, and that `ssh` there runs `true` promptly: a hung home folder blocks logins."
    return refuse("unreachable", cause, fix)


def _end_children() -> None:
    """An Ansible worker leads a process group of its own, which holds only it and the ssh that it ran."""
    if os.getpgrp() == os.getpid():
        handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler)
