"""Checks that floDl's launcher can start a listed worker, by a shell script for the controller's machine.

The launcher logs in with the worker's own `ssh` block and enters its `path`. There it runs a binary that
`fdl` built in the controller's checkout, or with --no-prebuild the worker's own `fdl`.

That machine need not be one of the hosts, and only its own ssh set-up shows what the launcher will meet.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import replace

from flodl_modules.module_utils.base.findings import WARNING, Finding
from flodl_modules.module_utils.base.looks import quoted

from ..config import Cluster, Host, Ssh
from ..config.values import names_this_machine, same_as

# The user's options come before these, as in floDl.
_DEFAULTS = (
    *("BatchMode=yes", "StrictHostKeyChecking=accept-new"),
    *("ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3"),
)
# $1 is the worker's path and $2 its PATH, if the file sets one. A marker file's name comes on stdin.
# It is sent as one line, for a login whose shell is csh.
_ON_WORKER = r"""
read -r marker; echo; echo flodl-login
cd -- "$1" || exit 0
echo flodl-path
[ -z "$marker" ] || [ ! -e "$marker" ] || echo flodl-shared
PATH=${2:-$PATH}; command -v fdl >/dev/null || exit 0
until [ -f fdl.yml ] || [ -f fdl.yaml ] || [ -f fdl.json ]; do [ "$PWD" != / ] && cd .. || exit 0; done
echo flodl-fdl
"""
# The arguments are ssh's. A new host key is accepted, as by floDl, but written to /dev/null.
_ON_CONTROLLER = r"""
me=$(id -un); echo; echo "flodl-user $me"; cd
if [ "$worker" = "${FLODL_HOST_NAME:-$(uname -n)}" ]; then echo flodl-local; exit 0; fi
marker=
if cd -- "${checkout#\~/}" 2>/dev/null && marker=$(mktemp .flodl-shared.XXXXXXXX 2>/dev/null); then
    trap 'rm -f "$marker"' EXIT; trap 'exit 1' HUP INT TERM PIPE
    echo flodl-marked
fi
set -- -T -l "${login:-$me}" "$@"
known=$(ssh -G "$@" 2>/dev/null | sed -n 's/^userknownhostsfile //p')
set -- -o "UserKnownHostsFile=/dev/null $known" -o UpdateHostKeys=no -o ControlPath=none "$@"
ask() { echo "$marker" | ssh -o LogLevel=ERROR "$@" "$command"; }
tunnel() { listen=$1; shift; ask -o ExitOnForwardFailure=yes -R "127.0.0.1:$listen:127.0.0.1:$port" "$@"; }
if [ -z "$port" ]; then ask "$@"; else tunnel 0 "$@" || tunnel "$port" "$@"; fi
exit 0 # Ansible would take ssh's 255 for its own connection's
"""


def launcher_host(cluster: Cluster, worker: Host) -> Host | None:
    """The machine whose launcher starts this host, which need not be one of the cluster's hosts."""
    if not (worker.worker and cluster.controller and (cluster.traits.has_launcher or not cluster.workload)):
        return None
    name = cluster.controller.host
    for host in cluster.hosts:
        if same_as(name) in (same_as(host.name), same_as(host.address)):
            return host
    own = Host(name, name)
    return own if names_this_machine(name) else replace(own, ssh=Ssh(name), ssh_implied=True)


def script(cluster: Cluster, host: Host, user: str | None) -> str:
    """For `sh -s`. With a `user` other than the login, that must be root."""
    worker, controller = host.worker, cluster.controller
    assert worker and controller
    ssh = worker.ssh or Ssh(host.name)
    arguments = [word for option in (*ssh.options, *_DEFAULTS) for word in ("-o", option)]
    for flag, value in (("-p", ssh.port), ("-i", ssh.identity_file)):
        arguments += [flag, str(value)] if value else []
    on_worker = "; ".join(_ON_WORKER.strip().splitlines())
    settings = {
        "worker": host.name,
        "checkout": controller.path,
        "login": ssh.user or "",
        "port": str(controller.port) if worker.tunnel else "",
        "command": shlex.join(["/bin/sh", "-c", on_worker, "sh", worker.path, host.env.get("PATH", "")]),
    }
    text = " ".join(f"{name}={shlex.quote(value)}" for name, value in settings.items()) + _ON_CONTROLLER
    run = shlex.join(["sh", "-c", text, "sh", *arguments, "--", ssh.target])
    if user:
        name = shlex.quote(user)
        run = f'if [ "$(id -un)" = {name} ]; then {run}; else su -s /bin/sh -c {shlex.quote(run)} {name}; fi'
    return f"{{ {run}\n}} </dev/null\n"


def judge_launch(cluster: Cluster, host: Host, stdout: str, stderr: str) -> list[Finding]:
    """From what the script printed."""
    worker, controller = host.worker, cluster.controller
    assert worker and controller
    seen = dict(re.findall(r"^flodl-(\w+) ?(.*?)\s*$", stdout, re.M))
    said = quoted(stderr.strip() or "no reply")
    if "user" not in seen:
        cause = f"Cannot check on {controller.host} that the launcher can start {host.name}: {said}"
        fix = f"Make `ssh {controller.host}` log in as the user who runs the launcher, or deploy from there."
        return [Finding("launcher-unchecked", cause, fix)]
    launcher = f"{seen['user']} on {controller.host}"
    if "local" in seen:
        return []
    if "login" not in seen:
        how = " with a remote forward" * worker.tunnel
        cause = f"The launcher's user, {launcher}, cannot log in to {host.name}{how}: {said}"
        fix = "Authorize a key of that user's that needs no prompt, or correct the worker's `ssh` block."
        return [Finding("launcher-login-failed", cause, fix)]
    if "path" not in seen:
        cause = f"The launcher's login cannot enter {worker.path} on {host.name}: {said}"
        return [Finding("project-missing", cause, "Give an absolute `path` that this login may enter.")]
    if "shared" in seen:
        return []
    cause = f"{worker.path} on {host.name} is not the checkout {controller.path} of {controller.host}"
    if "marked" not in seen:
        cause = f"{launcher} cannot write in the checkout {controller.path}, to build for {host.name}"
    if "fdl" in seen:
        fix = "Start the launcher with --no-prebuild, so that the worker runs its own `fdl`."
        return [Finding("checkout-not-shared", f"{cause}.", fix, WARNING)]
    cause += f", and {host.name} has no `fdl` on its PATH with an fdl.yml to run."
    fix = "Mount the controller's checkout there, or install `fdl` and check the project out."
    return [Finding("nothing-to-launch", cause, fix)]
