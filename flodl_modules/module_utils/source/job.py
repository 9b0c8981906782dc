"""Runs a fetch and build in a detached process, which outlives the deploy or agent that starts it.

One job runs at a time. It holds build.lock and writes a heartbeat there. Each caller has a ticket, and polls
for the answer file of that name.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import re
import secrets
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NoReturn, Sequence

from ..base.files import locked, modified_at, remove, write_json
from ..base.findings import Refusal, damaged_records, refuse
from ..base.isolate import as_refusal
from ..base.layout import FORMAT, is_refusal, optional, read_stored
from ..base.looks import read
from ..base.processes import KILL_WAIT, end_all
from . import manifest
from .build import converge, expected_state
from .fetch import require_cwd, require_fetchable, require_origin
from .kept import Build, build_of, whole_record
from .order import Folder, Order, Origin, Source
from .shell import Shell, end_of, shown

HEARTBEAT = 0.25
SILENCE = 30.0  # beyond the stall time, after which the lock's holder counts as stuck
ANSWER_SECONDS = 7 * 86400
POLL = 0.05
_JOB = {"mark": str}
_ANSWER = {"ended": bool, **optional(refusal=(is_refusal, None), damaged=[str])}
SAY_EVERY = 2.0
STUCK_POLLS = 20  # in a row: a holder that has just taken the lock looks stuck for a moment


@dataclass(frozen=True)
class Outcome:
    before: Mapping[str, Any]  # from, commit, tree, cwd, build, bin, args, run, libtorch, env; or nothing
    after: Mapping[str, Any]
    build: Build | None  # the last good one; None only in check mode or while unfinished
    finished: bool = True
    repaired: bool = False  # built again with nothing in the state changed
    damaged: bool = False  # there was a build, and it was not whole

    @property
    def changes(self) -> list[str]:
        return sorted(key for key in self.after if self.after[key] != self.before.get(key))

    @property
    def changed(self) -> bool:
        return self.repaired or bool(self.changes)


def ensure_build(
    folder: Path,
    source: Source,
    *,
    libtorch_env: Mapping[str, str],
    libtorch_identity: str,
    ssh_options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    stall: float = 120.0,
    check: bool,
    ask_origin: bool = True,
    say: Callable[[str], None] | None = None,
    wait: float | None = None,
    ticket: str | None = None,
    yaml_zip: bytes | None = None,
) -> Outcome:
    """Fetch, and build if the tree, command, `env` or libtorch changed. Call it as the folder's owner.

    The work goes on if the caller dies, and the next call waits for it. With `wait`, the call returns
    unfinished after that many seconds, and a call with the same `ticket` follows the same job.
    A check without `ask_origin` takes a git ref to be where it was.
    """
    if not stall > 0 or not re.fullmatch(r"\w{1,64}", ticket or "any"):
        cause = "stall must be above 0, and a ticket is up to 64 letters and digits."
        raise refuse("bad-request", cause, "Correct the task's options.", permanent=True)
    place, origin = Folder(folder.absolute()), Origin.parse(source.from_)
    libtorch, declared = (libtorch_env, libtorch_identity), env is not None
    order = Order(place, source, origin, *libtorch, ssh_options, env or {}, stall, yaml_zip, declared)
    old = whole_record(place)
    before = old["state"] if old else {}
    damaged = old is None and place.record("build").exists()
    if old or not check:  # on a new host, an earlier role has yet to install the tools
        require_fetchable(order)
    if check:
        after = expected_state(order, old, ask_origin)
        if ask_origin and after != before and not (old and origin.ref):
            _preview(order)
        return Outcome(before, after, build_of(place, old), damaged=damaged)
    if not _follow(order, ticket or secrets.token_hex(8), wait, say):
        return Outcome(before, before, build_of(place, old), finished=False, damaged=damaged)
    new = whole_record(place)
    if new is None:
        raise refuse("build-killed", f"The build in {folder} was removed as it ended.", "Run it again.")
    repaired = old is not None and old["kept"] != new["kept"] and before == new["state"]
    return Outcome(before, new["state"], build_of(place, new), repaired=repaired, damaged=damaged)


def _preview(order: Order) -> None:
    """Refuses what shows without a fetch. A run manifest is left to the build, which has PyYAML."""
    tree = require_origin(order, Shell(order.stall))
    if tree and not (tree / manifest.NAME).is_file():
        require_cwd(tree, manifest.recipe_of(order.source, None)["cwd"])


def _follow(order: Order, ticket: str, wait: float | None, say: Callable[[str], None] | None) -> bool:
    """Whether the job ended in time."""
    started = said_at = time.monotonic()
    said, stuck = "", 0
    while (answer := _poll(order, ticket)) is None:
        now = time.monotonic()
        stuck = stuck + 1 if _is_stuck(order.folder, order.stall) else 0
        if stuck > STUCK_POLLS:
            cause = f"The process that builds in {order.folder.root} has stopped responding."
            raise refuse("busy", cause, "End it (`fuser build.lock` there names it), and check the disk.")
        over = wait is not None and now - started >= wait and not stuck
        if say and (over or now - said_at >= SAY_EVERY):
            said_at, line = now, shown(end_of(order.folder.log, 4096)[-1:])
            if line and line != said:
                say(said := line)
        if over:
            return False
        time.sleep(POLL)
    damaged_records.note(answer.get("damaged", ()))
    if answer.get("refusal"):
        raise Refusal.from_json(answer["refusal"])
    return True


def stop_build(folder: Path) -> bool:
    """End a running fetch or build with all its processes. Returns whether there was one."""
    place = Folder(folder.absolute())
    job = read_stored(place.record("job"), _JOB)
    if job:
        remove(place.record("job"))
        with locked(_lock_file(place), 2 * KILL_WAIT):
            end_all(job["mark"])
    return bool(job)


def _poll(order: Order, ticket: str) -> dict[str, Any] | None:
    """The answer of the ticket's job once it has ended. Starts that job as soon as no other one runs."""
    folder, answer_file = order.folder, order.folder.record(f"answer-{ticket}")
    with _lock_if_free(folder) as lock:
        answer = read_stored(answer_file, _ANSWER)
        if answer and answer["ended"]:
            remove(answer_file)
            return answer
        if lock is None:
            return None
        orphans = read_stored(folder.record("job"), _JOB)
        if orphans:
            end_all(orphans["mark"])
            remove(folder.record("job"))
        if answer:
            remove(answer_file)
            fix = "Run it again. If nobody stopped it, check the host's memory and disk."
            raise refuse("build-killed", "The build was killed.", fix, log=shown(end_of(folder.log)))
        for unread in answer_file.parent.glob("answer-*"):  # each caller removes its own without the lock
            if time.time() - modified_at(unread) > ANSWER_SECONDS:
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
        threading.Thread(target=_watch, args=(order.folder, lock, shell), daemon=True).start()
        os.environ.update(order.env)
        refusal = None
        try:
            converge(order, shell)
        except Exception as error:
            refusal = as_refusal(error).to_json()
        end_all("", shell.session)  # a daemon that left the session, such as sccache, may serve others
        answer = {"format": FORMAT, "ended": True, "refusal": refusal, "damaged": damaged_records}
        write_json(answer_file, answer)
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


def _watch(folder: Folder, lock: int, shell: Shell) -> None:
    """Shows that the job lives, and ends it once its record has been taken away."""
    while os.path.exists(folder.record("job")):
        with contextlib.suppress(OSError):
            _write_heartbeat(lock)
        time.sleep(HEARTBEAT)
    end_all(shell.mark, shell.session)
    os._exit(0)


def _lock_file(folder: Folder) -> Path:
    return folder.root / "build.lock"


def _write_heartbeat(lock: int) -> None:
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
            _write_heartbeat(lock)
            yield lock
    finally:
        os.close(lock)


def _is_stuck(folder: Folder, stall: float) -> bool:
    try:
        return time.monotonic() - float(read(_lock_file(folder))) > stall + SILENCE
    except ValueError:
        return False
