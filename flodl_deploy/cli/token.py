"""Reads a cluster's token and certificate on its controller's host, for an admin who has not deployed it."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from typing import NamedTuple

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.layout import path_name
from flodl_modules.module_utils.install.release import CERTIFICATE, TOKEN

from ..config import Cluster, Controller, check_token
from ..login import python_command, reply_in
from ..ssh import is_local, ssh_arguments, ssh_command

WAIT = 60.0
_READ = f"""
import json, os, sys
user, home, folder = json.loads(sys.argv[1])
home = home or os.environ.get("FLODL_HOME") or "~/.flodl"
place = os.path.join(os.path.expanduser("~" + (user or "")), home[2:] if home[:2] == "~/" else home, folder)
try:
    token = open(os.path.join(place, {TOKEN!r})).read()
    file = os.path.join(place, {CERTIFICATE!r})
    chain = json.load(open(file))["certificate"] if os.path.exists(file) else None
except OSError as error:
    sys.exit("%s: %s" % (error.filename, error.strerror))
print("\\n" + json.dumps([token, chain]))
"""


class Deployed(NamedTuple):
    token: str
    certificate: str | None  # the user's own


def read_deployed(cluster: Cluster, controller: Controller) -> Deployed:
    """Nothing is kept here, so an admin who loses the login has nothing to ask with."""
    host = cluster.host(controller.host)
    assert host
    folder = f"clusters/{cluster.name}/hosts/{path_name(host.name)}/current"
    wanted = json.dumps([host.user, host.home, folder])
    remote = host.ssh if not is_local(host) else None
    program = python_command(_READ, None if remote else sys.executable, wanted)
    for command in (program, ["sudo", "-n", *program])[: 2 if host.become and host.user else 1]:
        if remote:
            command = ssh_command(ssh_arguments(cluster, remote), shlex.join(command))
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=WAIT,
            )
        except subprocess.TimeoutExpired:
            said = f"no reply in {WAIT:g} s"
            break
        if not done.returncode:
            token, chain = reply_in(done.stdout)
            return Deployed(check_token(token, f"The token on {host.name}"), chain)
        said = done.stderr.strip().rpartition("\n")[2].rstrip(".")
    cause = f"This machine has no token for {cluster.name}, and cannot read it on {host.name}: {said}."
    fix = (
        "If the cluster is down, run `fdl-deploy up`. Otherwise log in as the user who runs it, "
        "or name that user in deploy.user, with deploy.become and a sudo that asks for no password."
    )
    raise refuse("no-key", cause, fix)
