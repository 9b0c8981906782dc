"""How a runtime process starts, logs and ends."""

from __future__ import annotations

import collections
import contextlib
import errno
import logging
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from flodl_modules.module_utils.base.files import explain_os_error, write_json
from flodl_modules.module_utils.base.findings import OUT_OF_MEMORY, Finding, Refusal, refuse
from flodl_modules.module_utils.install.release import require_intact_settings

from .protocol import printable
from .settings import Settings

log = logging.getLogger("flodl")
_stop_hooks: list[Callable[[], object]] = []
_fault_hooks: list[Callable[[Finding], object]] = []
_FAULT_HOOK_LIMIT = 2.0  # seconds
# How torch, CUDA, ROCm and their libraries say it.
_NO_MEMORY = re.compile(r"out.of.(device.|host.)?memory|(can't|cannot) allocate|alloc_failed|bad_alloc", re.I)


class LogLimit:
    """Bounds the lines that callers with no credentials cause, as they could otherwise flush the log."""

    def __init__(self, lines: int, what: str) -> None:
        """At most so many `lines` are logged in any minute, the warning that `what` go unlogged included."""
        self._what = what
        self._times: collections.deque[float] = collections.deque([-math.inf] * lines, maxlen=lines)
        self._warned_at = -math.inf

    def allows(self) -> bool:
        now = time.monotonic()
        if now - self._times[0] < 60:
            return False
        self._times.append(now)
        if now - self._times[0] < 60 <= now - self._warned_at:  # this is the last line for now
            self._warned_at = now
            log.warning("Further %s go unlogged for up to a minute.", self._what)
            return False
        return True


def before_stop(work: Callable[[], object]) -> None:
    """Have the main thread do this, which must be brief, when a signal ends the process."""
    _stop_hooks.append(work)


def before_failing(work: Callable[[Finding], object]) -> None:
    """Have this called with the finding when a fault ends the process."""
    _fault_hooks.append(work)


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    )


def spawn(name: str, work: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Start a thread. An exception that escapes it ends the process as a fault."""
    thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def python_command(module: str) -> list[str]:
    """The command that runs one of our modules, from the same folder or zipapp as this process."""
    start = "import runpy, sys; sys.path[:0] = sys.argv[1:2]; runpy.run_module(sys.argv[2], None, '__main__')"
    return [sys.executable, "-I", "-c", start, str(Path(__file__).parents[1]), module]


def run_process(role: str, main: Callable[[Settings], object]) -> NoReturn:
    """Run `main` on the config file named by the one argument, until a signal or a fault."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _stop())
    if len(sys.argv) != 2:
        log.error("Usage: python -m flodl_runtime.%s CONFIG.json", role)
        os._exit(2)
    ending = threading.Lock()
    fault_file = None

    def fail(error: BaseException | None) -> NoReturn:
        ending.acquire()  # the first fault is the cause; any other thread's is its effect
        refusal = _as_refusal(role, error)
        log.error("%s", refusal)
        if fault_file:
            with contextlib.suppress(OSError):  # on a full disk, the log is all there is
                write_json(fault_file, refusal.to_json())
        for hook in _fault_hooks:
            spawn("fault", hook, refusal.findings[0]).join(_FAULT_HOOK_LIMIT)
        os._exit(refusal.exit_code)

    threading.excepthook = lambda caught: fail(caught.exc_value)
    try:
        settings = Settings.read(Path(sys.argv[1]))
        fault_file = settings.path("fault_file")
        fault_file.unlink(missing_ok=True)
        require_intact_settings(Path(sys.argv[1]))
        settings.check_format()
    except (Refusal, OSError) as error:
        fail(error)
    # Only the main thread handles signals, so it must never enter a call that blocks in torch.
    spawn(role, main, settings)
    while True:
        time.sleep(0.2)


def _stop() -> NoReturn:
    """Run the hooks and exit at once: Python's own shutdown would wait for threads blocked in torch."""
    while _stop_hooks:
        with contextlib.suppress(Exception):
            _stop_hooks.pop()()
    with contextlib.suppress(OSError):
        os.write(2, time.strftime("%Y-%m-%d %H:%M:%S Stopped on a signal.\n").encode())
    os._exit(0)


def _as_refusal(role: str, error: BaseException | None) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if is_out_of_memory(error):
        said = printable(str(error).partition("\n")[0], 300).rstrip(".") or type(error).__name__
        return refuse(
            OUT_OF_MEMORY,
            f"The {role} process ran out of memory: {said}.",
            "Free memory on its host or GPU, lower the context or the precision, or add a node. "
            "Then run `fdl-deploy up`.",
        )
    if isinstance(error, OSError) and error.filename:
        return explain_os_error(error)
    log.error("Unexpected error:", exc_info=error)
    return refuse(
        "runtime-crashed",
        f"The {role} process failed with {type(error).__name__}: {error}",
        "See the traceback in its log (`fdl-deploy logs HOST`), and report it if it happens again.",
    )
