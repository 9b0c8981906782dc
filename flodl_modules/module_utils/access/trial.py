"""Tries what a service will do at a far end, with the same ssh options. Nothing is written there."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import struct
import subprocess
from typing import Callable, Sequence

from ..base import commands
from ..base.account import service_account
from ..base.findings import Refusal, refuse
from ..base.isolate import Overdue, isolated
from ..base.looks import quoted
from ..base.remote import Remote, retry_dropped_login
from ..system.programs import install_fix
from . import relay

TIMEOUT = 30.0
_UNREACHABLE = re.compile(
    r"Could not resolve|ssh: connect to|timed out|_exchange_identification|not responding|did not answer"
)
_SFTP_INIT, _SFTP_OPEN, _SFTP_OPENDIR, _SFTP_HANDLE = 1, 3, 11, 102
_FOR_READING = struct.pack(">II", 1, 0)
_USUAL_KEYS = (".ssh/id_ed25519", ".ssh/id_ecdsa", ".ssh/id_rsa")


class _Opened(Exception):
    """The forward is open, and need not be used."""


def require(program: str) -> str:
    """The program's path."""
    path = shutil.which(program)
    if path is None:
        cause = f"{program} is not on {service_account(None).name}'s PATH."
        raise refuse("program-missing", cause, install_fix(program), permanent=True)
    return path


def try_data(remote: Remote, options: Sequence[str], timeout: float = TIMEOUT) -> list[str]:
    """Open the folder over SFTP. Returns which of the account's ~/.ssh and usual keys can be opened too."""
    command = [*remote.ssh(options), "-s", "--", remote.login, "sftp"]
    opened: list[str] = []

    def attempt() -> str | None:
        fault, opened[:] = isolated(lambda: _open_folder(command, remote.path), timeout=timeout)
        return fault

    _try(remote, f"read {remote.path}", attempt, timeout)
    return opened


def try_tunnel(remote: Remote, options: Sequence[str], forward: str, timeout: float = TIMEOUT) -> None:
    """Ask for the forward, else for the relay. A closed port passes: a launcher listens only in a run."""
    forbidden = ""  # what ssh said of the forward, so that a dropped login repeats only the second step

    def ask(*arguments: str) -> str | None:
        said: list[str] = []

        def hear(line: str) -> None:
            if "open confirm" in line or "open failed: connect failed: Connection refused" in line:
                raise _Opened
            if line.strip() in (relay.OPEN, relay.CLOSED):
                raise _Opened
            if not line.startswith(("debug", "OpenSSH_", "Authenticated")):
                said.append(line)

        with contextlib.suppress(_Opened):
            commands.run([*remote.ssh(options), *arguments], stall=2 * timeout, on_line=hear)
            return "\n".join(said)
        return None

    def attempt() -> str | None:
        nonlocal forbidden
        if not forbidden:
            said = isolated(lambda: ask("-vv", "-W", forward, "--", remote.login), timeout=timeout)
            if said is None or "administratively prohibited" not in said:
                return said
            forbidden = said
        said = isolated(lambda: ask("-T", "--", remote.login, f"{relay.COMMAND} {forward}"), timeout=timeout)
        return None if said is None else f"{forbidden}\n{said}"

    _try(remote, f"forward to {forward}", attempt, timeout)


def try_source(url: str, remote: Remote, options: Sequence[str], timeout: float = TIMEOUT) -> None:
    """List the tree or the repository."""
    env = {**os.environ, "LC_ALL": "C"}
    if url.startswith("git+"):
        env.update(GIT_SSH_COMMAND=shlex.join(Remote(remote.host).ssh(options)), GIT_SSH_VARIANT="ssh")
        command = [require("git"), "ls-remote", "--", url[4:].rpartition("#")[0] or url[4:], "HEAD"]
    else:
        shell = remote.rsync_shell(options)
        command = [require("rsync"), "--list-only", "-e", shell, "--", remote.spec.rstrip("/") + "/"]

    def attempt() -> str | None:
        ended = commands.run(command, stall=2 * timeout, env=env)
        return None if ended.ok else ended.output

    _try(remote, f"read {remote.path}", lambda: isolated(attempt, timeout=timeout), timeout)


def gives_shell(remote: Remote, options: Sequence[str], timeout: float = TIMEOUT) -> bool:
    command = [*remote.ssh(options), "--", remote.login, "echo flodl''shell"]

    def attempt() -> str:
        return isolated(lambda: commands.run(command, stall=timeout).output, timeout=timeout)

    with contextlib.suppress(Overdue):
        return "flodlshell" in retry_dropped_login(attempt, lambda said: said)
    return False


def _try(remote: Remote, aim: str, attempt: Callable[[], str | None], timeout: float) -> None:
    """`attempt` returns what went wrong, or None. It raises Overdue after `timeout`."""
    require("ssh")
    try:
        said = retry_dropped_login(attempt, lambda text: text)
    except Overdue:
        said = f"It did not answer in {timeout:g} s."
    if said is not None:
        raise _refusal(remote, aim, said or "The connection closed.")


def _refusal(remote: Remote, aim: str, said: str) -> Refusal:
    user = service_account(None).name
    if "Host key verification failed" in said:
        cause = f"{user} does not know the host key that {remote.host} shows."
        fix = (
            f"Log in to {remote.host} once from the control node, checking its fingerprint, and deploy again."
            f" Or add its key to {user}'s ~/.ssh/known_hosts."
        )
        return refuse("far-key-unknown", cause, fix, log=said)
    cause = f"{user} cannot {aim} at {remote.login}: {quoted(said)}"
    if _UNREACHABLE.search(said):
        return refuse("far-unreachable", cause, f"Check that {remote.host} is up, and the name and the port.")
    if re.search(r"Permission denied \(|Too many authentication", said):
        fix = (
            f"Deploy again, which authorizes this host's key, or give {user} a key that {remote.host} knows."
        )
        return refuse("far-login-refused", cause, fix)
    fix = f"Check that it exists, that the login may {aim}, and that the key's line and sshd_config allow it."
    return refuse("far-access-denied", cause, fix)


def _open_folder(command: Sequence[str], path: str) -> tuple[str | None, list[str]]:
    """What went wrong or None, and what else could be opened. Nothing is read."""
    pipe = subprocess.PIPE
    ssh = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)

    def ask(request: bytes) -> bytes:
        assert ssh.stdin and ssh.stdout and ssh.stderr
        with contextlib.suppress(BrokenPipeError):
            os.write(ssh.stdin.fileno(), struct.pack(">I", len(request)) + request)
        head = ssh.stdout.read(4)
        if len(head) < 4:
            raise EOFError(ssh.stderr.read().decode(errors="replace"))
        if head[0]:  # text where a length belongs
            raise EOFError("The login printed text in place of SFTP: see its shell and its start-up files.")
        return ssh.stdout.read(int.from_bytes(head, "big"))

    def fault(kind: int, place: str, rest: bytes = b"") -> str | None:
        name = os.fsencode(place)
        reply = ask(struct.pack(">BII", kind, 1, len(name)) + name + rest)
        size = int.from_bytes(reply[9:13], "big")
        return None if reply[0] == _SFTP_HANDLE else reply[13 : 13 + size].decode(errors="replace")

    try:
        ask(struct.pack(">BI", _SFTP_INIT, 3))
        said = fault(_SFTP_OPENDIR, path)
        if said is not None or fault(_SFTP_OPENDIR, ".ssh") is not None:
            return said, []
        return None, [".ssh", *(key for key in _USUAL_KEYS if fault(_SFTP_OPEN, key, _FOR_READING) is None)]
    except EOFError as error:
        return str(error), []
    finally:
        ssh.kill()
