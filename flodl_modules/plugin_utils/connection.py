"""How Ansible reaches a host of the cluster file, and the sockets through which ssh shares a connection.

Ansible names one by host, port and user. An alias that two config files map to different machines would
then reach whichever was used first.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ansible import constants, context

from flodl_deploy.config import Cluster, Host, Ssh
from flodl_deploy.ssh import is_local, ssh_options

from ..module_utils.base.address import resolve
from ..module_utils.base.files import digest

CONFIG_WAIT = 10.0  # `Match exec` may run anything
MAX_SOCKET_PATH = 86  # a socket's path on a Mac, less the suffix that ssh adds while it binds one
_ARGUMENTS = ("ssh_args", "ssh_common_args", "ssh_extra_args")
_FLAGS = {"port": "-p", "remote_user": "-l", "private_key_file": "-i"}
# Ansible's default adds -C, and compressing weights and wheels only slows them down.
SHARED_CONNECTIONS = "-o ControlMaster=auto -o ControlPersist=60s"

# Variables under which an inventory may already have said the same thing.
ALIASES = {
    "ansible_host": ("ansible_ssh_host",),
    "ansible_user": ("ansible_ssh_user",),
    "ansible_port": ("ansible_ssh_port",),
    "ansible_private_key_file": ("ansible_ssh_private_key_file",),
    "ansible_pipelining": ("ansible_ssh_pipelining",),
}


def socket_for_run(host: str, folder: str) -> str:
    """The control path for tasks that are not ours: one that no other run or inventory host uses."""
    name = digest([constants.DEFAULT_LOCAL_TMP, host])[:8]
    real = os.fsencode(os.path.realpath(os.path.expanduser(folder)))
    fits = len(real) + len(f"/{name}") + 40 <= MAX_SOCKET_PATH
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
        command += shlex.split(option(name) or "")
    for name, flag in _FLAGS.items():
        command += [flag, option(name)] if option(name) else []
    words = [str(word) for word in (*command, "--", option("host") or host)]
    # Each task is a process of its own, so a link in the run's folder remembers the name.
    known = Path(constants.DEFAULT_LOCAL_TMP, f"route-{digest(words)}")
    if not known.is_symlink():
        with contextlib.suppress(FileExistsError):
            known.symlink_to(digest([words, route(words) or constants.DEFAULT_LOCAL_TMP])[:10])
    connection.set_option("control_path", f"%(directory)s/{os.readlink(known)}")


def accept_sudo_rs(connection: Any) -> None:
    """Teach the connection's sudo plugin the words of sudo-rs, on which Ansible would time out.

    It prints the prompt that it is given as `[sudo: PROMPT] Password:`.
    """
    sudo = connection.become
    if sudo and sudo.name == "sudo":
        sudo.check_password_prompt = lambda output: bool(sudo.prompt) and sudo.prompt.encode() in output
        sudo.fail = (*type(sudo).fail, "Authentication failed, try again")
        sudo.missing = (*type(sudo).missing, "interactive authentication is required")


def route(command: Sequence[str]) -> list[str] | None:
    """The settings that this `ssh -G` command prints, and the addresses that they lead to.

    None where they do not tell: a jump host has settings of its own, and a ProxyCommand may go anywhere.
    """
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=CONFIG_WAIT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stdout.splitlines()
    settings = dict(line.partition(" ")[::2] for line in lines)
    if "hostname" not in settings or settings.keys() & {"proxyjump", "proxycommand"}:
        return None
    return [*lines, *resolve(settings["hostname"])]


def connection_variables(cluster: Cluster, host: Host) -> dict[str, Any]:
    """The file's word on this host's connection, less what a command-line flag overrides."""
    variables: dict[str, Any] = {"ansible_pipelining": True}
    if host.become:
        variables["ansible_become"] = True
    if host.ssh is None or is_local(host):
        return {**variables, "ansible_connection": "local", "ansible_python_interpreter": sys.executable}
    configured_args, origin = _ssh_setting("ssh_args")
    common = [_ssh_setting("ssh_common_args")[0] or "", shlex.join(ssh_options(cluster, host.ssh))]
    optional = {
        "ansible_host": host.ssh.target,
        "ansible_port": host.ssh.port,
        "ansible_user": None if context.CLIARGS.get("remote_user") else host.ssh.user,
        "ansible_private_key_file": None
        if context.CLIARGS.get("private_key_file")
        else host.ssh.identity_file and str(host.ssh.identity_file),
        "ansible_python_interpreter": "auto_silent"
        if constants.config.get_config_value_and_origin("INTERPRETER_PYTHON")[1] == "default"
        else None,
        "ansible_ssh_args": SHARED_CONNECTIONS if origin == "default" else configured_args,
        "ansible_ssh_common_args": " ".join(filter(None, common)),
        "ansible_control_path": None
        if _ssh_setting("control_path")[0]
        else socket_for_run(host.name, _ssh_setting("control_path_dir")[0]),
    }
    return variables | {name: value for name, value in optional.items() if value}


def missing_from(variables: Mapping[str, Any], cluster: Cluster, host: Host) -> dict[str, Any]:
    """The file's settings that a host's inventory variables leave open."""
    if "ansible_host" in variables and "ansible_connection" not in variables:  # whatever its name resolves to
        host = replace(host, ssh=host.ssh or Ssh(host.name), ssh_implied=False)
    wanted = connection_variables(cluster, host)
    return {
        name: value
        for name, value in wanted.items()
        if not any(spelling in variables for spelling in (name, *ALIASES.get(name, ())))
    }


def login_of(variables: Mapping[str, Any]) -> list[str | None]:
    """The address and the port that a host's variables give Ansible."""
    return [str(variables[name]) if name in variables else None for name in ("ansible_host", "ansible_port")]


def _ssh_setting(name: str) -> tuple[Any, str]:
    from ansible.plugins.loader import connection_loader

    connection_loader.get("ssh", class_only=True)  # registers the plugin's settings
    value, origin = constants.config.get_config_value_and_origin(
        name, plugin_type="connection", plugin_name="ssh"
    )
    return context.CLIARGS.get(name) or value, origin
