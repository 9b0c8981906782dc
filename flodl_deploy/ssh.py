"""OpenSSH arguments for a host of the cluster file."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from flodl_modules.module_utils.base.address import is_ours, resolve
from flodl_modules.module_utils.base.files import digest

from .config import Cluster, Host, Ssh

# A host that goes silent ends its connection after 20 s instead of blocking for ever.
KEEPALIVE = ("-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=4")
# A config file's own ControlPath may name a socket that leads to another machine.
UNSHARED = ("-o", "ControlPath=none")


def is_local(host: Host) -> bool:
    """Whether the host is the control node itself, and so needs no SSH."""
    return host.ssh is None or (host.ssh_implied and any(map(is_ours, resolve(host.address))))


def ssh_options(cluster: Cluster, ssh: Ssh) -> list[str]:
    """The cluster's and the host's options for ssh. The user's come first, as ssh keeps the first value."""
    arguments = ["-F", _shell_safe(cluster.ssh_config)] if cluster.ssh_config else []
    for option in ssh.options:
        arguments += ["-o", option]
    return [*arguments, *KEEPALIVE]


def _shell_safe(config: Path) -> str:
    """ssh puts this path unquoted into a ProxyJump's shell command, so a link with a plain name stands in."""
    if shlex.quote(str(config)) == str(config):
        return str(config)
    link = Path.home() / ".ansible" / "flodl" / digest(str(config))
    link.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(config)
    return str(link)


def ssh_arguments(cluster: Cluster, ssh: Ssh) -> list[str]:
    """All that follows `ssh` and comes before the remote command."""
    arguments = ssh_options(cluster, ssh)
    for flag, value in (("-l", ssh.user), ("-p", ssh.port), ("-i", ssh.identity_file)):
        if value:
            arguments += [flag, str(value)]
    return [*arguments, "--", ssh.target]


def ssh_command(arguments: Sequence[str], remote: str) -> list[str]:
    """The words that run one command on a connection of its own. `arguments` are as `ssh_arguments` gives."""
    return ["ssh", "-T", "-o", "ConnectTimeout=10", *UNSHARED, *arguments, remote]
