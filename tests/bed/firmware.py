"""A host's first process: it assembles the root file system and then becomes systemd.

It starts as PID 1 of new namespaces, prints its process id as the machine knows it, and reads its
settings as one line of JSON, which arrives once the host's network cable is plugged in.
"""

import ctypes
import json
import os
import stat
import uuid
from pathlib import Path

from .process import SYSTEM_PATH, StrPath

MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_SHARED = 0x1, 0x20, 0x1000, 0x4000, 0x100000
MNT_DETACH = 0x2
CLONE_NEWCGROUP = 0x2000000
DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
    "fuse": (10, 229),
    "net/tun": (10, 200),
}
MACHINE = "/run/machine-root"
CREDENTIALS = "/run/host/credentials"

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: StrPath | int) -> None:
    converted = [ctypes.c_ulong(a) if isinstance(a, int) else os.fsencode(a) for a in arguments]
    if getattr(_libc, function)(*converted) != 0:
        raise OSError(ctypes.get_errno(), f"{function}{arguments}: {os.strerror(ctypes.get_errno())}")


def mount(kind: str, target: StrPath, options: str = "", flags: int = 0) -> None:
    os.makedirs(target, exist_ok=True)
    call("mount", kind, target, kind, flags, options)


def bind(source: str, target: str, *, writable: bool) -> None:
    if not os.path.exists(target):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        Path(target).mkdir() if os.path.isdir(source) else Path(target).touch()
    call("mount", source, target, "", MS_BIND | MS_REC, "")
    if not writable:
        call("mount", "", target, "", MS_BIND | MS_REMOUNT | MS_RDONLY, "")


def enter_root(ram: str, name: str, saved: list[str]) -> None:
    """Make the host's overlay the root, with the machine's root at MACHINE."""
    os.chdir(ram)
    lower = ":".join([*saved, "base", "/"])
    mount("overlay", f"{name}/root", f"lowerdir={lower},upperdir={name}/disk,workdir={name}/work,index=off")
    os.chdir(f"{name}/root")
    mount("tmpfs", "run", "mode=755")
    os.mkdir("." + MACHINE)
    call("pivot_root", ".", "." + MACHINE)


def mount_kernel_views() -> None:
    """Read-only wherever a write would reach the machine; network settings are the host's own."""
    mount("proc", "/proc")
    bind("/proc/sys/net", "/proc/sys/net", writable=True)
    bind("/proc/sys", "/proc/sys", writable=False)
    mount("sysfs", "/sys", flags=MS_RDONLY)
    mount("cgroup2", "/sys/fs/cgroup")
    # The kernel's boot id never changes, and both journald and Ansible tell boots apart by it.
    Path("/run/boot_id").write_text(f"{uuid.uuid4()}\n")
    bind("/run/boot_id", "/proc/sys/kernel/random/boot_id", writable=False)


def populate_dev() -> None:
    mount("tmpfs", "/dev", "mode=755")
    os.mkdir("/dev/net")
    for name, numbers in DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"/dev/{name}", 0o666)
    mount("devpts", "/dev/pts", "newinstance,ptmxmode=666,mode=620,gid=5")
    os.symlink("pts/ptmx", "/dev/ptmx")


def main() -> None:
    print(os.readlink("/proc/self"), flush=True)
    settings = json.loads(input())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.umask(0o022)

    Path(settings["cgroup"], "cgroup.procs").write_text("0")
    call("unshare", CLONE_NEWCGROUP)
    enter_root(settings["ram"], settings["name"], settings["saved"])
    mount_kernel_views()
    populate_dev()
    for target, source, writable in sorted(settings["binds"]):  # Parents first.
        bind(MACHINE + source, target, writable=writable)
    call("umount2", MACHINE, MNT_DETACH)
    os.rmdir(MACHINE)
    call("mount", "", "/run", "", MS_SHARED, "")  # Or the credentials that systemd mounts reach no service.

    env = {"container": "bed", "PATH": SYSTEM_PATH}
    for name, value in settings["credentials"].items():  # As a container's manager passes them.
        os.makedirs(env.setdefault("CREDENTIALS_DIRECTORY", CREDENTIALS), mode=0o700, exist_ok=True)
        Path(CREDENTIALS, name).write_text(value)
    systemd = "/usr/lib/systemd/systemd"
    os.execve(systemd, [systemd], env)


if __name__ == "__main__":
    main()
