"""What follows from a host's recipe: the options of the modules that prepare it, and its far ends."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from flodl_deploy.access.lines import line_end
from flodl_deploy.config import Join
from flodl_deploy.config.values import names_loopback, same_as

from ..module_utils.base.address import join_address
from ..module_utils.base.findings import refuse
from ..module_utils.base.remote import Remote, parse_ssh
from .action import ClusterAction, plain
from .connection import login_of


def task_options(from_file: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """`env` becomes one JSON text, or Ansible would blank each of its values, even "1", in results."""
    options = {**plain(from_file), **{key: value for key, value in plain(task).items() if value is not None}}
    env = options.get("env") or {}
    if not isinstance(env, dict):
        raise refuse("bad-request", "env is not a map.", "Write NAME: value pairs.", permanent=True)
    options = with_case(options)
    env = options.get("env") or {}
    return {**options, "env": json.dumps({name: str(value) for name, value in env.items()}) if env else None}


def with_case(options: Mapping[str, Any]) -> dict[str, Any]:
    """A task's `case` chooses floDl's pointer `.active.CASE`, and leaves the file's `env` in force."""
    rest = {key: value for key, value in options.items() if key != "case"}
    case = options.get("case")
    return {**rest, "env": {**(options.get("env") or {}), "FDL_LIBTORCH_CASE": case}} if case else rest


def recipe_of(action: ClusterAction) -> Join | None:
    """A listed worker follows no recipe: floDl's launcher starts it."""
    return action.host.join if action.has_file and not action.host.worker else None


def recipe_options(action: ClusterAction, given: Mapping[str, Any], **from_file: Any) -> dict[str, Any]:
    """The task's options over the file's, over the defaults of a play that has no file."""
    join = recipe_of(action)
    if action.has_file:
        from_file.update(action.site_options, user=action.host.user)
    if join and (ssh := join.ssh):
        key = ssh.identity_file and str(ssh.identity_file)
        from_file.update(identity_file=key, ssh_options=list(ssh.options))
    layers = ({"cluster": "default", "host": action.name}, from_file, plain(given))
    return {key: value for layer in layers for key, value in layer.items() if value is not None}


def inventory_host(action: ClusterAction, far: Remote) -> str | None:
    """The inventory's name for the far end. Another port may lead to another machine."""
    logins = json.loads((action.variables.get("flodl_file") or {}).get("logins", "{}"))
    itself, sought = names_loopback(far.host), same_as(far.host)
    for name in [action.name] if itself else action.variables["groups"]["all"]:
        address, port = logins[name] if name in logins else login_of(action.variables["hostvars"][name])
        host = action.cluster.host(name) if action.has_file else None
        names = {str(one) for one in (name, address or name, host.address if host else name)}
        named = itself or sought in map(same_as, names)
        if named and str(far.port or 22) in ("22", str(port)):
            return str(name)
    return None


def ends_of(
    action: ClusterAction, lines: Sequence[Mapping[str, Any]], cluster: str, host: str
) -> list[dict[str, Any]]:
    """The far ends from which a host's lines are to be removed.

    A host could name any key, so a line goes only if it also ends in that host's own comment.
    """
    ends: dict[Remote, dict[str, Any]] = {}
    for line in lines:
        far = _far(line, host)
        login = {"host": far.host, "user": far.user, "port": far.port, "via": inventory_host(action, far)}
        end = ends.setdefault(far, {**login, "lines": {}})
        end["lines"][line_end(line["key"], cluster, host, line["purpose"])] = ""
    return list(ends.values())


def _far(line: Mapping[str, Any], host: str) -> Remote:
    try:
        login = parse_ssh(f"{line['user']}@{join_address(line['host'], line['port'] or 22)}")
    except ValueError:
        cause = f"The record on {host} names a far end that is no ssh login: {line['host']!r}."
        raise refuse("bad-value", cause, "Delete its far-line file in clusters/.installed/.") from None
    return Remote(login["target"], login["user"], login["port"] if line["port"] else None)
