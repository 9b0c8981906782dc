"""What a machine needs in order to run beds."""

import functools
import glob
import os
import shutil

from . import cgroups
from .process import SYSTEM_PATH, capture

# Debian package: a program of it, or a pattern for one of its files.
PACKAGES = {
    "dbus": "dbus-daemon",
    "dbus-user-session": "/usr/lib/systemd/user/dbus.socket",
    "fish": "fish",
    "iproute2": "ip",
    "libpam-systemd": "/usr/lib/*/security/pam_systemd.so",
    "nftables": "nft",
    "openssh-client": "ssh-keygen",
    "openssh-server": "sshd",
    "python3": "/usr/bin/python3",
    "sshfs": "sshfs",
    "sudo": "sudo",
    "systemd": "/usr/lib/systemd/systemd",
    "tcsh": "tcsh",
    "util-linux": "setpriv",
}


def _installed(evidence: str) -> bool:
    return bool(glob.glob(evidence) if evidence.startswith("/") else shutil.which(evidence, path=SYSTEM_PATH))


@functools.cache
def unavailable() -> str | None:
    """Why beds cannot run on this machine, or None if they can."""
    if os.geteuid() != 0:
        return "test hosts need root"
    if missing := [package for package, evidence in PACKAGES.items() if not _installed(evidence)]:
        return f"test hosts need these packages: {' '.join(missing)}"
    group = cgroups.current()
    if group is None or not os.access(group, os.W_OK):
        return "test hosts need a writable cgroup2 mount"
    attempt = capture(["unshare", "--mount", "--net", "--pid", "--fork", "true"], check=False)
    if attempt.returncode != 0:
        return f"test hosts need the right to create namespaces ({attempt.stderr.strip()})"
    return None
