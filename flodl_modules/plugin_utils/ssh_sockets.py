"""Names for the sockets through which ssh shares a connection.

Ansible names one by host, port and user. An alias that two config files map to different machines would
then reach whichever was used first.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ansible import constants

from ..module_utils.base.address import resolve
from ..module_utils.base.files import digest

CONFIG_WAIT = 10.0  # `Match exec` may run anything
PATH_ROOM = 86  # a socket's path on a Mac, less the suffix that ssh adds while it binds one
_ARGUMENTS = ("ssh_args", "ssh_common_args", "ssh_extra_args")
_FLAGS = {"port": "-p", "remote_user": "-l", "private_key_file": "-i"}


def socket_for_run(host: str, folder: str) -> str:
    """The control path for tasks that are not ours: one that no other run or inventory host uses."""
    name = digest([constants.DEFAULT_LOCAL_TMP, host])[:8]
    fits = len(os.fsencode(os.path.realpath(os.path.expanduser(folder)))) + len(f"/{name}") + 40 <= PATH_ROOM
    return f"%(directory)s/{name}%%C" if fits else "none"  # %C is 40 digits for the host, port and user


def name_socket(connection: Any, host: str) -> None:
    """Name an ssh connection's socket by its route, unless the user has chosen a control path."""
    if connection.transport != "ssh":
        return
    option = connection.get_option
    ours = [socket_for_run(host, folder) for folder in ("/", option("control_path_dir"))]
    if option("control_path") not in (None, "", *ours):
        return
    command = [option("ssh_executable"), "-G"]
    for name in _ARGUMENTS:
        command += connection._split_ssh_args(option(name) or "")
    for name, flag in _FLAGS.items():
        command += [flag, option(name)] if option(name) else []
    words = [str(word) for word in (*command, "--", option("host") or host)]
    # Each task is a process of its own, so a link in the run's folder remembers the name.
    known = Path(constants.DEFAULT_LOCAL_TMP, f"route-{digest(words)}")
    if not known.is_symlink():
        with contextlib.suppress(FileExistsError):
            known.symlink_to(digest([words, route(words) or constants.DEFAULT_LOCAL_TMP])[:10])
    connection.set_option("control_path", f"%(directory)s/{os.readlink(known)}")


def route(command: Sequence[str]) -> list[str] | None:
    """The settings that this `ssh -G` command prints, and the addresses that they lead to.

    None where they do not tell: a jump host has settings of its own, and a ProxyCommand may go anywhere.
    """
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=CONFIG_WAIT
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stdout.splitlines()
    settings = dict(line.partition(" ")[::2] for line in lines)
    if "hostname" not in settings or settings.keys() & {"proxyjump", "proxycommand"}:
        return None
    return [*lines, *resolve(settings["hostname"])]
