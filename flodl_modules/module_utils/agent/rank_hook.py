"""Runs as `sitecustomize` in each Python of a training job, and imports nothing of ours or of torch's.

It gives a rank a pipe of its own for its output, and starts a thread that sleeps until the agent asks for the
process's stacks and for how far its collectives have come. No failure here may reach the script.

Only torch's own counters tell a rank that spins in NCCL from one that computes, and a hook reaches ranks
under any launcher. Under `ptrace_scope` 1, py-spy may read a rank only because the hook has allowed it.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import sys
from types import FrameType
from typing import Any

VARIABLE = "FLODL_WATCH"
SOURCE_PATH, PACKAGE_PATH = "FLODL_SOURCE_PATH", "FLODL_PACKAGE_PATH"
IN_RANK = "FLODL_IN_RANK"  # marks the programs that a rank starts
STARTS = ("from multiprocessing.spawn import spawn_main", "from multiprocessing.forkserver import main")
PR_SET_PDEATHSIG, PR_SET_PTRACER = 1, 0x59616D61
MOST_THREADS, MOST_FRAMES = 64, 200
TCP_INFO = struct.Struct("=120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


def address(name: str, pid: int) -> str:
    """An abstract socket, which leaves no file."""
    return f"\0flodl-{name}-{pid}"


def peer_of(connection: socket.socket) -> int:
    """The pid at the other end."""
    return int(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def _take_own_pipe(settings: dict[str, Any]) -> None:
    """Only where the output still goes to the pipe that all share: the job may have redirected it."""
    shared = [number for number in (1, 2) if os.fstat(number).st_ino == settings["shared"]]
    rank, (number, inode) = int(os.environ["RANK"]), settings["pipes"][int(os.environ["LOCAL_RANK"])]
    path = f"/proc/{settings['agent']}/fd/{number}"
    if shared and os.stat(path).st_ino == inode:
        with open(path, "wb", 0) as pipe:
            pipe.write(b"\0rank %d\n" % rank)
            for number in shared:
                os.dup2(pipe.fileno(), number)


def _start_answering(settings: dict[str, Any]) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address(settings["name"], os.getpid()))
    listener.listen(4)
    # The thread takes no signal, so each still interrupts the script's own waits.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(_answer, (listener, settings["agent"], _thread.get_ident()))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # With ptrace_scope 1, only this lets the agent's py-spy read a process that cannot answer.
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(settings["agent"]), 0, 0, 0)


def _answer(listener: socket.socket, agent: int, main: int) -> None:
    collectives = _Collectives()
    with contextlib.suppress(Exception):
        inode = os.fstat(listener.fileno()).st_ino
        while os.fstat(listener.fileno()).st_ino == inode:  # a script may close what it did not open
            with listener.accept()[0] as connection, contextlib.suppress(Exception):
                if peer_of(connection) == agent:
                    answer = {"threads": _threads(main), "traffic": _traffic(), **collectives.describe()}
                    connection.sendall(json.dumps(answer).encode(), socket.MSG_NOSIGNAL)
    listener.detach()


def _threads(main: int) -> list[dict[str, Any]]:
    """The main thread is first, and so is each one's innermost frame."""
    threading, own = sys.modules.get("threading"), _thread.get_ident()
    names = {one.ident: one.name for one in threading.enumerate()} if threading else {}
    tops = {ident: frame for ident, frame in sys._current_frames().items() if ident != own}
    others = [(names.get(ident, "Thread"), frame) for ident, frame in tops.items() if ident != main]
    threads = [("MainThread", tops.get(main)), *others][:MOST_THREADS]
    return [{"name": name, "frames": _frames(frame)} for name, frame in threads]


def _frames(frame: FrameType | None) -> list[tuple[str, int, str]]:
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < MOST_FRAMES:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def _traffic() -> dict[str, tuple[int, int]]:
    """The bytes that each TCP connection has received and sent. /proc counts neither `recv` nor `send`.

    PyDLL keeps Python's lock. A busy script would take 5 ms to give it back, for each open file.
    """
    found, libc = {}, ctypes.PyDLL(None)
    with open("/proc/self/status", "rb") as status:
        slots = int(status.read().partition(b"\nFDSize:")[2].split()[0])
    info, link = ctypes.create_string_buffer(TCP_INFO.size), ctypes.create_string_buffer(64)
    size = ctypes.pointer(ctypes.c_uint(TCP_INFO.size))
    for fd in range(slots):
        is_tcp = libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, size) == 0
        if is_tcp and (length := libc.readlink(b"/proc/self/fd/%d" % fd, link, len(link))) > 0:
            sent, received = TCP_INFO.unpack(info.raw)
            found[link.raw[:length].decode(errors="replace")] = received, sent
    return found


class _Collectives:
    """Reads torch's flight recorders, one for NCCL and one for gloo. It asks nothing of a GPU."""

    def __init__(self) -> None:
        self._gloo: list[tuple[int, int]] = []
        self._unfinished: bool | None = None  # by the entries, as long as gloo's counts are those

    def describe(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with contextlib.suppress(Exception):  # torch is absent, half imported, or too old for a recorder
            c10d = sys.modules["torch.distributed.distributed_c10d"]
            if c10d.is_initialized():
                found["rank"] = c10d.get_rank()
                nccl, gloo = self._counts("nccl"), self._counts("fr")
                found["counts"] = nccl + gloo
                found["pending"] = self._gloo_is_pending(gloo) or any(one > done for one, done in nccl)
        return found

    @staticmethod
    def _dump(recorder: str, *, entries: bool = False) -> Any:
        dump = getattr(sys.modules["torch._C._distributed_c10d"], f"_dump_{recorder}_trace_json", None)
        return json.loads(dump(entries, False)) if dump else {}

    def _counts(self, recorder: str) -> list[tuple[int, int]]:
        """The last collective that each process group has enqueued, and the last that it has completed."""
        groups = self._dump(recorder).get("pg_status", {})
        ordered = (groups[key] for key in sorted(groups, key=int))
        return [
            (int(one["last_enqueued_collective"]), int(one["last_completed_collective"])) for one in ordered
        ]

    def _gloo_is_pending(self, counts: list[tuple[int, int]]) -> bool:
        """gloo completes out of order, so its counts only suggest it. Its entries take a while to read."""
        suggested = any(enqueued > completed for enqueued, completed in counts)
        if counts != self._gloo or not suggested:
            self._gloo, self._unfinished = counts, None
            return suggested
        if self._unfinished is None:
            self._unfinished = not all(one["retired"] for one in self._dump("fr", entries=True)["entries"])
        return self._unfinished


class _LoaderGuard:
    """Keeps the SIGTERM that launchers send to a rank's process group from a DataLoader's workers.

    A worker would die of it, and torch would then raise in the rank, which is about to save. So a worker
    leaves the group. A new Python of multiprocessing's loads torch for seconds before it learns its task, and
    holds the signal back until then. A fork server holds it for as long as the rank lives, as its workers
    end with it.
    """

    def __init__(self) -> None:
        self._is_due = self._has_wrapped = False
        self._parent = os.getppid()

    def install(self) -> None:
        os.register_at_fork(after_in_child=self._after_fork)
        command = " ".join(getattr(sys, "orig_argv", ()))
        if any(start in command for start in STARTS) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            __import__("multiprocessing.process")
            self._wrap_bootstrap()
            signal.signal(signal.SIGTERM, self._hold)

    def _hold(self, *_: object) -> None:
        """From now on it ends with its parent. A fork server and its workers would wait for each other."""
        self._is_due = True
        with contextlib.suppress(AttributeError):  # Linux only
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != self._parent:
            signal.raise_signal(signal.SIGKILL)

    def _after_fork(self) -> None:
        self._is_due, self._parent = False, os.getppid()
        self._wrap_bootstrap()

    def _wrap_bootstrap(self) -> None:
        """Under each start method, a child begins its task in `_bootstrap`."""
        kind: Any = getattr(sys.modules.get("multiprocessing.process"), "BaseProcess", None)
        if not self._has_wrapped and (bootstrap := getattr(kind, "_bootstrap", None)):

            def begin(process: Any, *arguments: Any, **options: Any) -> Any:
                self._settle(getattr(getattr(process, "_target", None), "__name__", "") == "_worker_loop")
                return bootstrap(process, *arguments, **options)

            kind._bootstrap, self._has_wrapped = begin, True

    def _settle(self, is_worker: bool) -> None:
        with contextlib.suppress(OSError):
            if is_worker:
                os.setpgid(0, 0)
        if signal.getsignal(signal.SIGTERM) == self._hold:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._is_due and not is_worker:
            signal.raise_signal(signal.SIGTERM)


def _install() -> None:
    with contextlib.suppress(Exception):
        _LoaderGuard().install()
    for step in (_take_own_pipe, _start_answering):
        with contextlib.suppress(Exception):
            step(json.loads(os.environ[VARIABLE]))
    if "RANK" in os.environ and "LOCAL_RANK" in os.environ:
        os.environ[IN_RANK] = "1"
    # A package of the source's own hides one of its name that another has had installed.
    installed = next((at for at, one in enumerate(sys.path) if one.endswith("-packages")), len(sys.path))
    sys.path[installed:installed] = filter(None, os.environ.get(PACKAGE_PATH, "").split(os.pathsep))
    # So that lab/train.py can import lab.settings. It comes last, and hides no installed package.
    sys.path.extend(filter(None, os.environ.get(SOURCE_PATH, "").split(os.pathsep)))
    # The environment's own sitecustomize, which this one hides, runs too.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _install()
