"""Reads a host's runs, logs and results through SSH, while no controller can pass the question on."""

from __future__ import annotations

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from flodl_modules.module_utils.base.client import Download
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.layout import APP, path_name

from ..config import Cluster
from ..login import python_command
from ..ssh import is_local, ssh_arguments, ssh_command
from .controller import GREETING, Tunnel

_ANSWER = f"""
import os, sys
sys.path.insert(0, os.path.realpath(sys.argv[1] + "/current/{APP}"))
from flodl_runtime.training.stored import main
os.write(1, {GREETING!r})
main(sys.argv[1])
"""
# The release belongs to the services' user, so root never runs it.
_AS_USER = """
import os, pwd, sys
user, *command = sys.argv[1:]
owner = user and pwd.getpwnam(user)
if owner and os.geteuid() == 0 != owner.pw_uid:
    os.initgroups(user, owner.pw_gid)
    os.setgid(owner.pw_gid)
    os.setuid(owner.pw_uid)
try:
    os.execv(command[0], command)
except OSError as error:
    sys.exit("%s: %s" % (command[0], error.strerror))
"""
# It goes by way of root, as a deploy does: sudo may allow that, and no other user.
_START = f"""
import json, os, pwd, sys
user, become, home, folder = json.loads(sys.argv[1])
home = home or os.environ.get("FLODL_HOME") or "~/.flodl"
root = os.path.join(os.path.expanduser("~" + (user or "")), home[2:] if home[:2] == "~/" else home, folder)
command = [root + "/current/env/bin/python", "-IBc", {_ANSWER!r}, root]
command = [sys.executable, "-ISc", {_AS_USER!r}, user or "", *command]
if user and become and os.geteuid() not in (0, pwd.getpwnam(user).pw_uid):
    command = ["sudo", "-n", *command]
try:
    os.execvp(command[0], command)
except OSError as error:
    sys.exit("%s: %s" % (command[0], error.strerror))
"""


def is_down(refusal: Refusal) -> bool:
    return refusal.findings[0].code == "controller-unreachable"


@contextlib.contextmanager
def ask_stored(cluster: Cluster, member: str | None, question: Mapping[str, Any]) -> Iterator[Download]:
    """`member` is the name under which a host has joined, or None for the controller's host."""
    assert cluster.controller
    members = {one.join.host or one.name: one for one in cluster.hosts if one.join}
    host = members.get(member) if member else cluster.host(cluster.controller.host)
    if host is None:
        cause = f"The cluster is down, and {cluster.path.name} does not say how to log in to {member}."
        raise refuse("host-silent", cause, "Run `fdl-deploy up`, and try again.")
    remote = None if is_local(host) else host.ssh
    folder = f"clusters/{cluster.name}/hosts/{path_name(host.name)}"
    wanted = json.dumps([host.user, host.become, host.home, folder])
    command = python_command(_START, None if remote else sys.executable, wanted)
    if remote:
        command = ssh_command(ssh_arguments(cluster, remote), shlex.join(command))

    def explain(_: Exception) -> Refusal:
        cause = f"The cluster {cluster.name} is down, and the runs on {host.name} cannot be read."
        fix = (
            "Run `fdl-deploy up`, and try again. "
            f"After a purge, copy logs/runs and script/run from {folder} in the host's flodl home."
        )
        if host.user:
            fix += (
                f" A login other than {host.user} needs deploy.become, and a sudo that asks for no password."
            )
        return refuse("controller-unreachable", cause, fix)

    with Tunnel(command, host.name) as tunnel, contextlib.ExitStack() as held:
        try:
            link = held.enter_context(tunnel.connect())
            link.sendall(json.dumps(question).encode() + b"\n")
        except OSError as error:
            raise explain(error) from None
        yield Download(held.enter_context(link.makefile("rb")), explain)
