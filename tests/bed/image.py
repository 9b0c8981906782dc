"""The overlay layers that turn this machine's root into a freshly installed host."""

import grp
import os
import pwd
import shutil
import stat
import uuid
from pathlib import Path

from .process import SYSTEM_PATH, capture

OP_ID = 1000
READY_FLAG = "run/bed-ready"

# Of the machine's top level, only these show through.
_VISIBLE = ("usr", "etc", "var", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
_EMPTIED = {
    **dict.fromkeys(("dev", "proc", "sys", "run", "home", "mnt", "opt", "srv"), 0o755),
    **dict.fromkeys(("etc/profile.d", "etc/ssh", "etc/systemd/system", "etc/systemd/user"), 0o755),
    **dict.fromkeys(("etc/sudoers.d", "var/lib/dbus", "var/lib/systemd", "var/log"), 0o755),
    "root": 0o700,
    "tmp": 0o1777,
    "var/tmp": 0o1777,
}
# The machine's own settings: package sources, mounts, name servers and enabled services.
_REMOVED = (
    *("etc/pip.conf", "etc/xdg/pip", "etc/uv", "etc/conda", "etc/npmrc", "etc/apt/apt.conf.d"),
    *("etc/fstab", "etc/resolv.conf", "etc/environment.d"),
    *(f"etc/rc{level}.d" for level in "S2345"),
)
# These would configure the kernel that hosts share with the machine, or wait for hardware.
_MASKED_UNITS = (
    "dev-hugepages.mount",
    "getty.target",
    "proc-sys-fs-binfmt_misc.automount",
    "sys-kernel-config.mount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "systemd-binfmt.service",
    "systemd-firstboot.service",
    "systemd-journald-audit.socket",
    "systemd-modules-load.service",
    "systemd-random-seed.service",
    "systemd-repart.service",
    "systemd-sysctl.service",
    "systemd-udev-trigger.service",
    "systemd-udevd.service",
)
_SSHD_CONFIG = """\
Include /etc/ssh/sshd_config.d/*.conf
HostKey /etc/ssh/ssh_host_ed25519_key
AuthorizedKeysFile /etc/ssh/authorized_keys .ssh/authorized_keys
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM yes
Subsystem sftp internal-sftp
"""
_ANNOUNCE_READY = f"""\
[Unit]
After=systemd-logind.service systemd-user-sessions.service

[Service]
ExecStartPost=touch /{READY_FLAG}
"""
_SUDOERS = f"""\
Defaults env_reset, use_pty, secure_path="{SYSTEM_PATH}"
root ALL=(ALL:ALL) ALL
%sudo ALL=(ALL:ALL) ALL
@includedir /etc/sudoers.d
"""


class Layer:
    """One overlayfs layer. Modes are explicit, so that the caller's umask does not matter."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder(".")

    def folder(self, name: str | Path, mode: int = 0o755) -> Path:
        path = self.root / name
        if not path.parent.exists():
            self.folder(Path(name).parent)
        path.mkdir(exist_ok=True)
        path.chmod(mode)
        return path

    def place(self, name: str) -> Path:
        """Where `name` goes, once its parents exist."""
        if not (self.root / name).parent.exists():
            self.folder(Path(name).parent)
        return self.root / name

    def write(self, name: str, text: str, mode: int = 0o644) -> None:
        self.place(name).write_text(text)
        self.place(name).chmod(mode)

    def empty(self, name: str, mode: int = 0o755) -> None:
        os.setxattr(self.folder(name, mode), "trusted.overlay.opaque", b"y")

    def remove(self, name: str) -> None:
        os.mknod(self.place(name), stat.S_IFCHR, 0)  # A whiteout.


def generate_key(path: Path) -> str:
    """Write a key pair and return its public half."""
    capture(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "bed", "-f", path])
    return path.with_name(path.name + ".pub").read_text()


def build_base(root: Path, *, public_key: str, hosts_file: str) -> None:
    """The layer that all hosts of a bed have in common."""
    layer = Layer(root)
    for name, mode in _EMPTIED.items():
        layer.empty(name, mode)
    for name in (*_REMOVED, *(set(os.listdir("/")) - {*_VISIBLE, *_EMPTIED})):
        layer.remove(name)
    if not Path("/usr/bin/python3").resolve().is_relative_to("/usr/local"):
        layer.empty("usr/local/bin")  # What was installed by hand here is not on a fresh host.

    for unit in _MASKED_UNITS:
        layer.place(f"etc/systemd/system/{unit}").symlink_to("/dev/null")
    layer.write("etc/systemd/journald.conf", "[Journal]\nSystemMaxFileSize=1M\nRuntimeMaxFileSize=1M\n")
    layer.folder("var/log/journal")

    layer.write("etc/ssh/sshd_config", _SSHD_CONFIG)
    layer.write("etc/ssh/authorized_keys", public_key)
    layer.folder("etc/ssh/sshd_config.d")
    layer.write("etc/systemd/system/ssh.service.d/ready.conf", _ANNOUNCE_READY)
    enabled = layer.place("etc/systemd/system/multi-user.target.wants/ssh.service")
    enabled.symlink_to("/usr/lib/systemd/system/ssh.service")

    layer.write("etc/hosts", hosts_file)
    layer.write("etc/environment", "")
    layer.write("etc/sudoers", _SUDOERS, 0o440)
    _write_accounts(layer)


def _write_accounts(layer: Layer) -> None:
    """The machine's system accounts without their passwords, and op in place of its people."""
    people = range(OP_ID, 60000)
    users = [tuple(user) for user in pwd.getpwall() if user.pw_uid not in people]
    users.append(("op", "x", OP_ID, OP_ID, "", "/home/op", "/bin/bash"))
    groups = {group.gr_name: group.gr_gid for group in grp.getgrall() if group.gr_gid not in people}
    groups["op"] = OP_ID
    layer.write("etc/passwd", "".join(":".join(map(str, user)) + "\n" for user in users))
    layer.write("etc/shadow", "".join(f"{user[0]}:*:::::::\n" for user in users), 0o600)
    layer.write("etc/group", "".join(f"{name}:x:{gid}:\n" for name, gid in groups.items()))
    layer.write("etc/gshadow", "".join(f"{name}:*::\n" for name in groups), 0o600)
    give_to_op(layer.folder("home/op"))


def give_to_op(folder: Path) -> None:
    shutil.chown(folder, OP_ID, OP_ID)


def build_disk(root: Path, name: str) -> str:
    """One host's writable layer, holding its identity. Returns its public host key."""
    layer = Layer(root)
    layer.write("etc/hostname", name + "\n")
    layer.write("etc/machine-id", uuid.uuid4().hex + "\n")
    return generate_key(layer.place("etc/ssh/ssh_host_ed25519_key"))
