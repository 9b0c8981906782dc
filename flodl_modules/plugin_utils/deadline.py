"""A bound on a call to a host, whatever its connection's settings."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

from ..module_utils.base.findings import refuse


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
        cause = f"Cannot reach {host}: it gave no answer to a command in {seconds:.0f} s."
        fix = (
            "Check its network, and that `ssh` there runs `true` promptly: a hung home folder blocks logins."
        )
        raise refuse("unreachable", cause, fix) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)


def _end_children() -> None:
    """An Ansible worker leads a process group of its own, which holds only it and the ssh that it ran."""
    if os.getpgrp() == os.getpid():
        handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler)
