#!/usr/bin/python3 -IS
"""Runs OpenSSH's SFTP server, read-only and confined to one folder. It is the forced command of a data key.

    flodl-confine.py FOLDER          serve, or fail if no way of confining works
    flodl-confine.py --try FOLDER    print the way that works, or why none does

It is copied alone to a far end, so it imports nothing of ours. The folder keeps its path.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import glob
import os
import pwd
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from typing import IO, Callable, Iterator, NamedTuple

ROOTS_COPY = "/etc/ssh/flodl-confine-"  # and the id of the user who may run it through sudo
SERVERS = ("/usr/lib*/openssh/sftp-server", "/usr/lib*/ssh/sftp-server", "/usr/lib*/sftp-server")
REQUESTS = "open,close,read,lstat,fstat,stat,opendir,readdir,realpath,readlink,statvfs,fstatvfs,limits"
PRIVATE = (".ssh", ".flodl", ".gnupg")  # in the home folder
NOWHERE = b"/dev/null/no/file"
PATIENCE = 20.0

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_BIND, MS_REC, MS_SLAVE, MNT_DETACH = 0x1, 0x1000, 0x4000, 0x80000, 0x2
PR_SET_NO_NEW_PRIVS = 38
LANDLOCK_CREATE, LANDLOCK_ADD, LANDLOCK_RESTRICT, LANDLOCK_BENEATH = 444, 445, 446, 1
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, EVERY_RIGHT = 0x1, 0x2, 0x4, 0x8, 0x1FFF
SFTP_OPEN, SFTP_LSTAT, SFTP_OPENDIR, SFTP_REALPATH, SFTP_STAT, SFTP_READLINK = 3, 7, 11, 16, 17, 19
SFTP_EXTENDED, SFTP_LARGEST, SFTP_STATVFS = 200, 256 * 1024, b"\0\0\0\x13statvfs@openssh.com"

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: str | bytes | int) -> int:
    words = [ctypes.c_ulong(one) if isinstance(one, int) else os.fsencode(one) for one in arguments]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


class Export:
    """The data folder as it is at this login. Raises OSError if it cannot be served."""

    def __init__(self, path: str, home: str) -> None:
        self.path, self.real = path, os.path.realpath(path)
        self._handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        private = [os.path.realpath(os.path.join(home, name)) for name in PRIVATE]
        if self.real == "/" or within(self.real, private[0]):
            raise PermissionError(0, f"{self.real} is no place for data")
        self.holds_home = any(self._places_of(folder) for folder in (os.path.realpath(home), private[0]))
        self._private_mounts = self._find_private_mounts()
        self.hidden = [place for folder in private for place in self._places_of(folder)]

    def _places_of(self, folder: str) -> list[str]:
        """Where that folder shows, relative to this one. A bind mount may show it under any name."""
        if not os.path.isdir(folder):
            return []
        parts = folder.split("/")
        above = {name: os.stat(name) for name in ("/".join(parts[: n + 1]) or "/" for n in range(len(parts)))}
        mounts = _mounts()
        # Only its own file system is looked at: another may hang.
        devices = {mount.device for mount in mounts if within(folder, mount.point)}
        tops = [mount.point for mount in mounts if mount.device in devices and within(mount.point, self.real)]
        places: set[str] = set()
        for top in (self.real, *tops):
            with contextlib.suppress(PermissionError, FileNotFoundError):
                found = os.stat(top)
                same = [name for name, theirs in above.items() if os.path.samestat(found, theirs)]
                places.update(os.path.join(top, os.path.relpath(folder, name)) for name in same)
        return sorted(os.path.relpath(place, self.real) for place in places)

    def _find_private_mounts(self) -> list[Mount]:
        return [mount for mount in _mounts() if within(mount.point, self.real) and not mount.propagates]

    def is_outdated(self) -> bool:
        """Whether another folder has taken its place, or it has a mount that a chroot cannot see."""
        return not self.is_at(self.path) or self._find_private_mounts() != self._private_mounts

    def is_at(self, place: str | int) -> bool:
        return os.path.samestat(os.stat(place), os.fstat(self._handle))

    def shows(self, real: str) -> bool:
        hidden = (os.path.normpath(os.path.join(self.real, place)) for place in self.hidden)
        return within(real, self.real) and not any(within(real, folder) for folder in hidden)

    def checked(self, request: bytes) -> bytes:
        """An SFTP request with its path resolved, or made unusable if that leads out of the folder."""
        kind, start = request[0], 5  # the kind and the id come first
        if kind == SFTP_EXTENDED and request.startswith(SFTP_STATVFS, start):
            start += len(SFTP_STATVFS)
        elif kind not in (SFTP_OPEN, SFTP_LSTAT, SFTP_OPENDIR, SFTP_REALPATH, SFTP_STAT, SFTP_READLINK):
            return request
        end = start + 4 + int.from_bytes(request[start : start + 4], "big")
        asked = os.path.join(self.real, os.fsdecode(request[start + 4 : end]))
        real = os.path.realpath(asked)
        if kind in (SFTP_LSTAT, SFTP_READLINK):  # these look at a link itself
            folder, name = os.path.split(asked)
            link = os.path.normpath(os.path.join(os.path.realpath(folder), name))
            real = link if self.shows(link) else real
        path = os.fsencode(real) if self.shows(real) else NOWHERE
        return request[:start] + struct.pack(">I", len(path)) + path + request[end:]


class Mount(NamedTuple):
    device: bytes
    point: str
    propagates: bool  # to a namespace that was made before it


def _mounts() -> list[Mount]:
    mounts = []
    with contextlib.suppress(FileNotFoundError), open("/proc/self/mountinfo", "rb") as table:
        for row in (line.split(b" ") for line in table):
            point = re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), row[4])
            mounts.append(Mount(row[2], os.fsdecode(point), row[6].startswith((b"shared:", b"master:"))))
    return mounts


@contextlib.contextmanager
def as_root() -> Iterator[None]:
    """Root's copy acts as the user, but for these blocks. Elsewhere the two ids are equal."""
    user = os.geteuid()
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(user)


def stay_user() -> None:
    os.setresgid(*[os.getegid()] * 3)
    os.setresuid(*[os.geteuid()] * 3)
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def start_server(folder: str, restrict: Callable[[str], None] = lambda program: None) -> IO[bytes]:
    """Returns its input once it has loaded all it needs. It has read a zero, as any request begins."""
    programs = [found for pattern in SERVERS for found in glob.glob(pattern)]
    if not programs:
        raise OSError(0, "OpenSSH's sftp-server is not installed")

    def prepare() -> None:
        stay_user()
        restrict(programs[0])

    command = [programs[0], "-R", "-p", REQUESTS]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, cwd=folder, preexec_fn=prepare)
    assert server.stdin
    os.write(server.stdin.fileno(), b"\0")
    deadline = time.monotonic() + PATIENCE
    while any(fcntl.ioctl(server.stdin.fileno(), termios.FIONREAD, bytes(4))):
        if server.poll() is not None or time.monotonic() > deadline:
            server.kill()
            raise OSError(0, "sftp-server did not start")
        time.sleep(0.002)
    return server.stdin


def in_chroot(export: Export) -> IO[bytes]:
    """Gives the running server a root that holds the folder alone. All mounts end with the login."""
    with as_root():
        call("unshare", CLONE_NEWNS)
        call("mount", 0, "/", 0, MS_REC | MS_SLAVE, 0)  # so that later mounts in the folder show too
    folder = os.open(export.path, os.O_RDONLY | os.O_DIRECTORY)  # a bind needs it from this namespace
    if not export.is_at(folder):
        raise OSError(0, "the folder was replaced")
    server, old = start_server("/"), f"/{os.urandom(8).hex()}"
    with as_root():
        os.umask(0o022)
        call("mount", "tmpfs", "/proc", "tmpfs", 0, "mode=755")
        os.mkdir(f"/proc{old}")
        call("pivot_root", "/proc", f"/proc{old}")  # for each process of the namespace
        os.chdir("/")
        os.makedirs(export.path, exist_ok=True)
        call("mount", f"{old}/proc/self/fd/{folder}", export.path, 0, MS_BIND | MS_REC, 0)
        call("umount2", old, MNT_DETACH)
        os.rmdir(old)
        for place in export.hidden:
            call("mount", "tmpfs", os.path.join(export.path, place), "tmpfs", MS_RDONLY, "mode=755")
    return server


def in_namespace(export: Export) -> IO[bytes]:
    """The same chroot, without root."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWUSER)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return in_chroot(export)


def in_landlock(export: Export) -> IO[bytes]:
    """Landlock must allow the server's own files, and cannot refuse `stat`. `Export.checked` refuses both."""
    try:
        rules = call("syscall", LANDLOCK_CREATE, struct.pack("=Q", EVERY_RIGHT), 8, 0)
    except OSError:
        raise OSError(0, "the kernel does not offer it") from None

    def restrict(program: str) -> None:
        allowed = {
            **dict.fromkeys([program, *glob.glob("/lib*"), *glob.glob("/usr/lib*")], READ_FILE | EXECUTE),
            **dict.fromkeys(["/etc/ld.so.cache", "/etc/nsswitch.conf", "/etc/passwd"], READ_FILE),
            os.devnull: READ_FILE | WRITE_FILE,
            export.real: READ_FILE | READ_DIR,
        }
        for path in filter(os.path.exists, allowed):
            rule = struct.pack("=Qi", allowed[path], os.open(path, os.O_PATH))
            call("syscall", LANDLOCK_ADD, rules, LANDLOCK_BENEATH, rule, 0)
        call("syscall", LANDLOCK_RESTRICT, rules, 0)

    return start_server(export.real, restrict)


def relay(server: IO[bytes], check: Callable[[bytes], bytes] | None) -> None:
    """Passes on the client's requests. The server answers directly."""
    client, sent = sys.stdin.buffer, 1
    signal.signal(signal.SIGCHLD, lambda *_: os._exit(0))
    while 0 < (size := int.from_bytes(client.read(4), "big")) <= SFTP_LARGEST:
        request = client.read(size)
        if len(request) < size:
            break
        request = check(request) if check else request
        server.write((struct.pack(">I", len(request)) + request)[sent:])
        server.flush()
        sent = 0
    server.close()
    os.wait()


def run(confine: Callable[[Export], IO[bytes]], export: Export, *, serve: bool) -> str | None:
    """Returns why that way does not work. It runs in a child, since a failed attempt cannot be undone."""
    news, tell = os.pipe()
    child = os.fork()
    if not child:
        try:
            server = confine(export)
            stay_user()
            os.write(tell, b"\n")
            if serve:
                relay(server, export.checked if confine is in_landlock else None)
        except Exception as error:
            os.write(tell, os.fsencode(getattr(error, "strerror", None) or repr(error)))
        finally:
            os._exit(0)
    os.close(tell)
    said = os.read(news, 1000)
    if not said.startswith(b"\n"):
        return os.fsdecode(said) or "it crashed"
    stay_user()
    with contextlib.suppress(OSError):
        while not select.select([news], [], [], 1)[0] and not export.is_outdated():
            pass
    os.kill(child, signal.SIGKILL)  # sshfs connects again, and then sees the folder as it is
    return None


def main(arguments: list[str]) -> int:
    path, serve, for_user = arguments[-1], "--try" not in arguments, sys.argv[0].startswith(ROOTS_COPY)
    home, roots_copy = os.path.expanduser("~"), f"{ROOTS_COPY}{os.geteuid()}"

    def report(outcome: str, detail: str, *, failed: bool) -> int:
        if not serve:
            print(outcome, detail)
        elif failed:
            print(f"This key may read only {path}, and nothing is served: {detail}", file=sys.stderr)
        return int(failed)

    if serve and "sftp" not in os.environ.get("SSH_ORIGINAL_COMMAND", "sftp").partition(" ")[0]:
        return report("", "it speaks only SFTP", failed=True)
    if for_user:
        user = pwd.getpwuid(int(sys.argv[0][len(ROOTS_COPY) :]))
        os.initgroups(user.pw_name, user.pw_gid)
        os.setegid(user.pw_gid)
        os.seteuid(user.pw_uid)
        home = user.pw_dir
    try:
        export = Export(path, home)
    except OSError as error:
        return report("unreadable", str(error.strerror), failed=True)
    ways = {"namespace": in_namespace, "landlock": in_landlock}
    if os.getuid() == 0:
        ways = {"chroot": in_chroot, **({} if for_user else ways)}
    faults = []
    for way, confine in ways.items():
        if confine is in_landlock and os.path.exists(roots_copy):
            with contextlib.suppress(FileNotFoundError):
                quiet = None if serve else subprocess.PIPE
                done = subprocess.run(["sudo", "-n", roots_copy, *arguments], stdout=quiet, check=False)
                if done.returncode == 0:
                    return report("sudo", "home" * export.holds_home, failed=False)
        fault = run(confine, export, serve=serve) if sys.platform == "linux" else "this is not Linux"
        if fault is None:
            return report(way, "home" * export.holds_home, failed=False)
        faults.append(f"{way}: {fault}")
    return report("none", "; ".join(faults), failed=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
