"""How Ansible reaches a host of the cluster file."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ansible import constants, context

from flodl_deploy.config import Cluster, Host, Ssh
from flodl_deploy.ssh import is_local, ssh_options

from .ssh_sockets import socket_for_run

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
        "ansible_python_interpreter": "python3",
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
