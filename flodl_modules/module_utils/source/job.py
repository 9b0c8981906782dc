"""A fetch and build run in a process of their own, which holds the folder's lock and outlives its caller."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, Iterator, NoReturn

from ..base.files import locked, remove, write_json
from ..base.findings import refuse
from ..base.isolate import as_refusal
from ..base.layout import FORMAT, read_stored
from ..base.looks import read
from ..base.processes import KILL_WAIT, end_all
from .build import converge
from .order import Folder, Order
from .shell import Shell, end_of, shown

BEAT = 0.25
SILENCE = 30.0  # beyond the stall time, after which the lock's holder counts as stuck
ANSWERS_LAST = 7 * 86400


def _lock_file(folder: Folder) -> Path:
    return folder.root / "build.lock"


def _beat(lock: int) -> None:
    os.pwrite(lock, b"%20.1f" % time.monotonic(), 0)


@contextlib.contextmanager
def _lock_if_free(folder: Folder) -> Iterator[int | None]:
    folder.root.mkdir(parents=True, exist_ok=True)
    lock = os.open(_lock_file(folder), os.O_RDWR | os.O_CREAT, 0o644)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            _beat(lock)
            yield lock
    finally:
        os.close(lock)


def is_stuck(folder: Folder, stall: float) -> bool:
    try:
        return time.monotonic() - float(read(_lock_file(folder))) > stall + SILENCE
    except ValueError:
        return False


def advance(order: Order, ticket: str) -> dict[str, Any] | None:
    """The answer of the ticket's job once it has ended. Starts that job as soon as no other one runs."""
    folder, answer_file = order.folder, order.folder.record(f"answer-{ticket}")
    with _lock_if_free(folder) as lock:
        answer = read_stored(answer_file)
        if answer and answer["ended"]:
            remove(answer_file)
            return answer
        if lock is None:
            return None
        orphans = read_stored(folder.record("job"))
        if orphans:
            end_all(orphans["mark"])
            remove(folder.record("job"))
        if answer:
            remove(answer_file)
            fix = "Run it again. If nobody stopped it, check the host's memory and disk."
            raise refuse("build-killed", "The build was killed.", fix, log=shown(end_of(folder.log)))
        for unread in answer_file.parent.glob("answer-*"):
            if time.time() - unread.stat().st_mtime > ANSWERS_LAST:
                remove(unread)
        mark = Shell(order.stall).mark
        write_json(folder.record("job"), {"format": FORMAT, "mark": mark})
        write_json(answer_file, {"format": FORMAT, "ended": False})
        folder.log.write_bytes(b"")
        child = os.fork()
        if child == 0:
            _detach(order, lock, mark, answer_file)
        os.waitpid(child, 0)
    return None


def _detach(order: Order, lock: int, mark: str, answer_file: Path) -> NoReturn:
    """Ansible deletes a module's code when it ends, so this forks and imports nothing of ours afterwards."""
    try:
        os.setsid()
        if os.fork():
            os._exit(0)
        _forget_caller(lock)
        shell = Shell(order.stall, order.folder.log, mark, os.getsid(0))
        threading.Thread(target=_keep_watch, args=(order.folder, lock, shell), daemon=True).start()
        os.environ.update(order.env)
        refusal = None
        try:
            converge(order, shell)
        except Exception as error:
            refusal = as_refusal(error).to_json()
        end_all("", shell.session)  # a daemon that left the session, such as sccache, may serve others
        write_json(answer_file, {"format": FORMAT, "ended": True, "refusal": refusal})
        remove(order.folder.record("job"))
    finally:
        os._exit(0)


def _forget_caller(lock: int) -> None:
    """Its locks, pipes and signal handlers. Holding its output open would keep ssh waiting."""
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    for handle in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, lock}:
        with contextlib.suppress(OSError):
            os.close(handle)
    os.chdir("/")


def _keep_watch(folder: Folder, lock: int, shell: Shell) -> None:
    """Shows that the job lives, and ends it once its record has been taken away."""
    while os.path.exists(folder.record("job")):
        with contextlib.suppress(OSError):
            _beat(lock)
        time.sleep(BEAT)
    end_all(shell.mark, shell.session)
    os._exit(0)


def stop_build(folder: Path) -> bool:
    """End a running fetch or build with all its processes. Returns whether there was one."""
    place = Folder(folder.absolute())
    job = read_stored(place.record("job"))
    if job:
        remove(place.record("job"))
        with locked(_lock_file(place), 2 * KILL_WAIT):
            end_all(job["mark"])
    return bool(job)
