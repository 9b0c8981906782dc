"""From a host of the file to its entry on the roster, and from an entry back to a connection."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flodl_deploy.config import Cluster, Host, Join, Ssh
from flodl_deploy.fleet.roster import Entry, Login

from ...module_utils.base.files import digest
from ...module_utils.base.machine import this_machine
from ...module_utils.base.records import Survey
from ...module_utils.base.remote import Remote
from ..action import plain
from ..connection import ALIASES, connection_variables

# What ssh or a shell would run, or names a file here. It never goes to a host, nor is it taken from one.
_OWN = (
    "ansible_connection",
    "ansible_private_key_file",
    "ansible_python_interpreter",
    "ansible_ssh_common_args",
    "ansible_ssh_extra_args",
    "ansible_become_method",
)
_SECRET = re.compile(r"sshpass|passw(or)?d[= ]|secret|token", re.IGNORECASE)


def _setting(variables: Mapping[str, Any], name: str) -> Any:
    return next((plain(variables[one]) for one in (*ALIASES.get(name, ()), name) if one in variables), None)


def _login(host: Host, variables: Mapping[str, Any]) -> Login:
    port, user = _setting(variables, "ansible_port"), _setting(variables, "ansible_user")
    try:
        return Login(_setting(variables, "ansible_host") or host.address, port and int(port), user)
    except ValueError:  # an inventory may hold anything
        return Login(host.name)


def asked_of(host: Host, variables: Mapping[str, Any]) -> str:
    """All that decides where a host's services lie."""
    return digest([host.home, host.user, host.become, vars(_login(host, variables))])


def is_at(entry: Entry, host: Host, variables: Mapping[str, Any]) -> bool:
    """Whether the entry is this host's, at the address and port that the file or inventory still gives it."""
    login = _login(host, variables)
    return (entry.name, entry.login.host, entry.login.port) == (host.name, login.host, login.port)


def head_of(cluster: Cluster, host: Host) -> str:
    if cluster.controller and not cluster.traits.has_launcher:
        return digest([cluster.controller.host, cluster.controller.port])
    join = host.join or Join()
    return digest([join.controller, join.ssh and join.ssh.target])


def entry_of(cluster: Cluster, host: Host, variables: Mapping[str, Any], survey: Survey) -> Entry:
    return Entry(
        name=host.name,
        user=plain(survey["user"]),
        home=plain(survey["flodl_home"]),
        machine=plain(survey["machine"]),
        marks=tuple(plain(survey["marks"])),
        login=_login(host, variables),
        local=_setting(variables, "ansible_connection") == "local",
        become=str(_setting(variables, "ansible_become")).lower() in ("true", "yes", "1"),
        head=head_of(cluster, host),
        asked=asked_of(host, variables),
        ends=tuple(dict.fromkeys(_ends(host, plain(survey["user"])))),
    )


def _ends(host: Host, user: str) -> Iterator[Login]:
    join = host.join
    if join is None or host.worker or (join.ssh and join.ssh.identity_file):
        return
    hop = Remote(join.ssh.target, join.ssh.user, join.ssh.port) if join.ssh else None
    urls = (join.data_source, join.source and join.source.from_)
    for far in filter(None, [hop, *(Remote.of_url(url or "") for url in urls)]):
        yield Login(far.host, far.port, far.user or user)


def way_of(cluster: Cluster, host: Host, variables: Mapping[str, Any]) -> dict[str, Any]:
    """The file's ssh options, and what the inventory adds. deploy.ssh_config is left out, as it may move."""
    implied = connection_variables(cluster, host)
    added = {name: _setting(variables, name) for name in _OWN}
    ssh = host.ssh or Ssh(host.name)
    return {
        "identity_file": ssh.identity_file and str(ssh.identity_file),
        "options": [option for option in ssh.options if not _SECRET.search(option)],
        "variables": {
            name: value
            for name, value in added.items()
            if value and value != implied.get(name) and not _SECRET.search(str(value))
        },
    }


def settings_for(cluster: Cluster, entry: Entry, way: Mapping[str, Any]) -> dict[str, Any]:
    """Connection variables. What was local to another control node is reached by ssh."""
    key, login = way.get("identity_file"), entry.login
    ssh = Ssh(login.host, login.user, login.port, key and Path(key), tuple(way.get("options", ())))
    here = entry.local and entry.machine == this_machine()
    host = Host(entry.name, login.host, None if here else ssh, entry.become)
    settings = {
        "ansible_connection": "ssh",
        **connection_variables(cluster, host),
        "ansible_become": entry.become,
    }
    return {**settings, **way.get("variables", {})}
