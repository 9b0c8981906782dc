"""The way to floDl's launcher: straight, or through SSH, by a forward or by the far end's relay."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import IO, Any, Callable, Iterator, NamedTuple, Sequence

from ..access import relay
from ..base.address import join_address
from ..base.commands import is_on_path
from ..base.files import remove
from ..base.findings import Refusal, refuse
from ..base.remote import Purpose, Remote, retry_dropped_login, ssh_options
from .recipe import Place, Recipe

LOOPBACK = "127.0.0.1"
OPEN_WAIT = 20.0
ANSWER_WAIT = 5.0
_SOCKETS = "flodl-tunnel-"
FORBIDDEN = "is forbidden there"
# Becomes the command. A subshell stays behind, and ends their process group when our pipe closes.
_LEASHED = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-'


def options_for(recipe: Recipe, place: Place, purpose: Purpose) -> list[str]:
    """As in floDl, the key and options of `join.ssh` serve the data and the source too."""
    ssh = recipe.ssh or {}
    return ssh_options(place.keys, purpose, ssh.get("identity_file"), ssh.get("options") or ())


class Way(NamedTuple):
    address: tuple[str, int]  # to dial
    check: Callable[[], None] = lambda: None  # refuses once the tunnel has closed
    watch_command: Sequence[str] = ()  # has the far end's relay print the launcher's state
    is_forwarded: bool = False  # the far sshd then logs each connection that finds no launcher


@contextlib.contextmanager
def way_to_launcher(recipe: Recipe, place: Place) -> Iterator[tuple[str, int]]:
    """The address to dial."""
    with open_way(recipe, place) as way:
        yield way.address


@contextlib.contextmanager
def open_way(recipe: Recipe, place: Place) -> Iterator[Way]:
    """Each tunnel takes a free port, so one that an old agent left is no obstacle."""
    if not recipe.ssh:
        yield Way((recipe.controller_host, recipe.controller_port))
        return
    if not is_on_path("ssh"):
        from ..access.trial import require  # which an idle agent should not pay for

        require("ssh")
    hop = Remote(recipe.ssh["target"], recipe.ssh.get("user"), recipe.ssh.get("port"))
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    far = join_address(recipe.controller_host, recipe.controller_port)
    options = options_for(recipe, place, "tunnel")
    with _socket_folder() as folder, contextlib.ExitStack() as held:
        shared = [f"ControlPath={folder}/ssh", "ControlPersist=no", *options]
        command = hop.ssh(["ControlMaster=yes", *shared, "ExitOnForwardFailure=yes"])
        command += ["-N", "-T", "-L", f"{LOOPBACK}:{port}:{far}", "--", hop.login]
        session = [*hop.ssh(["ControlMaster=no", *shared]), "-T", "--", hop.login, f"{relay.COMMAND} {far}"]

        def attempt() -> tuple[str | None, str, subprocess.Popen[bytes], IO[bytes]]:
            held.close()
            # To append, or ssh would write on where `check` has cut.
            said = held.enter_context(Path(folder, "said").open("ab+", buffering=0))
            os.unlink(said.name)
            ssh = held.enter_context(_leashed(command, said))
            return _fault(ssh, port, said), _text(said), ssh, said

        fault, log, ssh, said = retry_dropped_login(attempt, lambda outcome: outcome[0] and outcome[1])

        def check() -> None:
            if ssh.poll() is not None:
                cause = f"The tunnel to {far} through {hop.login} has closed."
                raise refuse("tunnel-failed", cause, "Check that host.", log=_text(said))
            said.truncate(0)  # ssh writes a line for each connection that finds no launcher

        watch: Sequence[str] = ()
        if fault == FORBIDDEN:
            log = _try_relay(session)
            if relay.OPEN in log or relay.CLOSED in log:
                fault, port, watch = None, held.enter_context(_relayed(session)), [*session, relay.WATCH]
        if fault:
            cause = f"The tunnel to {far} through {hop.login} {fault}."
            fix = "Check that host, and that this user's key may forward to that port."
            raise refuse("tunnel-failed", cause, fix, log=log)
        yield Way((LOOPBACK, port), check, watch, is_forwarded=not watch)


def found_nobody(fault: Refusal) -> bool:
    """Whether a tunnel failed before any sshd answered, so that to try again soon troubles no one."""
    signs = ("ssh: connect to host ", "ssh: Could not resolve hostname ")
    return fault.findings[0].code == "tunnel-failed" and any(sign in fault.log for sign in signs)


@contextlib.contextmanager
def _socket_folder() -> Iterator[str]:
    """In /tmp, since a socket's path must be short. It is locked for as long as it is in use."""
    remove_stale_sockets()
    made = Path("/tmp", os.urandom(4).hex())
    made.mkdir(0o700)
    handle = os.open(made, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        made = made.rename(made.with_name(_SOCKETS + made.name))  # unlocked, it would pass for stale
        yield str(made)
    finally:
        with contextlib.suppress(OSError):
            remove(made)
        os.close(handle)


def remove_stale_sockets() -> None:
    """This user's, which a kill or a power cut has left."""
    for folder in glob.glob(f"/tmp/{_SOCKETS}*"):
        with contextlib.suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(handle).st_uid == os.geteuid():
                    remove(Path(folder, "ssh"))
                    os.rmdir(folder)
            finally:
                os.close(handle)


def _try_relay(session: Sequence[str]) -> str:
    """What the far end says to one connection."""
    try:
        said = subprocess.run(
            session,
            input=relay.http_request(relay.STATE),
            capture_output=True,
            timeout=OPEN_WAIT,
            check=False,
        ).stderr
    except subprocess.TimeoutExpired as late:
        said = late.stderr or b""
    return said.decode(errors="replace").strip()


@contextlib.contextmanager
def _relayed(session: Sequence[str]) -> Iterator[int]:
    """A port that hands each connection to a session of ssh, which shares the tunnel's login."""

    def accept() -> None:
        sessions: list[subprocess.Popen[bytes]] = []
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError), listener.accept()[0] as stream:
                if ended.is_set():
                    break
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                ends: dict[str, Any] = {"stdin": stream, "stdout": stream, "stderr": subprocess.DEVNULL}
                sessions = [one for one in sessions if one.poll() is None]
                sessions.append(subprocess.Popen(session, start_new_session=True, **ends))
        for one in sessions:
            one.kill()
            one.wait()

    ended = threading.Event()
    with socket.create_server((LOOPBACK, 0)) as listener:
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            ended.set()
            with contextlib.suppress(OSError):
                relay.connect(listener.getsockname()).close()  # ends the accept
            thread.join(ANSWER_WAIT)


@contextlib.contextmanager
def _leashed(command: Sequence[str], said: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Ends with the block, or with us if we are killed. ssh stays in its group, so it needs no Tether."""
    argv = ["/bin/sh", "-c", _LEASHED, "tunnel", *command]
    ssh = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=said, stderr=said, start_new_session=True)
    try:
        yield ssh
    finally:
        with contextlib.suppress(OSError):  # closing the pipe may not do: a fork of ours may hold it open
            os.killpg(ssh.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            ssh.communicate(timeout=ANSWER_WAIT)


def _fault(ssh: subprocess.Popen[bytes], port: int, said: IO[bytes]) -> str | None:
    """A live ssh proves nothing, so a connection is sent through. A closed port beyond it is no fault."""
    deadline = time.monotonic() + OPEN_WAIT
    while True:
        time.sleep(0.05)
        if ssh.poll() is not None:
            return "did not open"
        try:
            stream = relay.connect((LOOPBACK, port))
            break
        except OSError:
            if time.monotonic() > deadline:
                return f"did not open in {OPEN_WAIT:g} s"
    relay.exchange(stream, relay.STATE)
    return FORBIDDEN if "administratively prohibited" in _text(said) else None


def _text(said: IO[bytes]) -> str:
    said.seek(0)
    return said.read(4000).decode(errors="replace").strip()
