"""Edits and checks a far end's authorized_keys, and reads its host keys.

A far end needs only `sh`, as a NAS has.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.address import is_ours, resolve
from flodl_modules.module_utils.base.commands import SERVICE_PATH
from flodl_modules.module_utils.base.looks import quoted, read
from flodl_modules.module_utils.base.remote import retry_dropped_login

from ..config import Cluster, Ssh
from ..config.values import names_loopback
from ..ssh import KEEPALIVE, UNSHARED, ssh_arguments
from .lines import CONFINE, DECIDE, FILES, RELAY, fallback, program

PATIENCE = 90.0
_HOST_KEY = r"((?:ssh|ecdsa|sk)-[\w@.-]+ [A-Za-z0-9+/=]+)"
# The login's PATH may lack the system's folders, and its banner a line break.
_BEGIN = f'PATH="$PATH:{SERVICE_PATH}"; echo'
_SHOW_HOST_KEYS = """\
for file in /etc/ssh/ssh_host_*_key.pub; do [ -r "$file" ] && echo "flodl-host-key $(cat "$file")"; done
"""
# $1 is "check" or "apply". Then come triples: a key, its line or nothing, and that line's fallback.
_EDIT = (
    f"{FILES}confine={CONFINE} relay={RELAY}"
    + r"""
set -e; umask 077; export LC_ALL=C; cd "$HOME"
mode=$1; shift
file=$PWD/.ssh/authorized_keys
[ ! -L "$file" ] || file=$(readlink -f "$file")
[ ! -e "$file" ] || cat "$file" >/dev/null
wanted() {
    case $2 in *"$confine"*) form=$FLODL_DATA ;; *"$relay"*) form=$FLODL_TUNNEL ;; *) form=; esac
    case $form in
        plain) printf '%s\n' "$3" ;;
        held) grep -asF -e "$1" "$file" | grep -aF -e "$confine" || true ;;
        *) printf '%s\n' "$2"
    esac
}
differs() {
    [ "$FLODL_DATA" != confined ] || is_current "$confine" "$FLODL_CONFINE" || return 0
    [ "$FLODL_TUNNEL" != confined ] || is_current "$relay" "$FLODL_RELAY" || return 0
    [ $# -gt 0 ] || return 1
    keys=$(while [ $# -gt 0 ]; do printf '%s\n' "$1"; shift 3; done)
    lines=$(while [ $# -gt 0 ]; do wanted "$@"; shift 3; done | sed '/^$/d' | sort)
    [ "$(grep -asF -e "$keys" "$file" | sort)" != "$lines" ]
}
differs "$@" || { echo flodl-done; exit 0; }
[ ! -e "$file" ] || [ -w "$file" ] || { echo "$file is not writable" >&2; exit 1; }
[ "$mode" = apply ] || { echo flodl-changed; echo flodl-done; exit 0; }
mkdir -p .ssh
new=$file.flodl-new tries=0
if command -v flock >/dev/null; then
    exec 9>>.ssh/.flodl-lock
    lock() { flock -n 9; }
else
    lock() { mkdir .ssh/.flodl-locked 2>/dev/null && trap 'rmdir .ssh/.flodl-locked' EXIT; }
fi
until lock; do
    tries=$((tries + 1))
    [ $tries -lt 40 ] || { echo "Another edit holds the lock $PWD/.ssh/.flodl-lock*" >&2; exit 1; }
    sleep 1
done
touch "$file"
[ "$FLODL_DATA" != confined ] || install_program "$confine" "$FLODL_CONFINE" 600
[ "$FLODL_TUNNEL" != confined ] || install_program "$relay" "$FLODL_RELAY" 600
while [ $# -gt 0 ]; do
    line=$(wanted "$@")
    cp -p "$file" "$new"
    grep -avF -e "$1" "$file" >"$new" || [ $? = 1 ]
    [ -z "$line" ] || printf '%s\n' "$line" >>"$new"
    sync "$new" 2>/dev/null || true
    mv -f "$new" "$file"
    shift 3
done
for program in "$confine" "$relay"; do grep -qsF -e "$program" "$file" || remove_program "$program"; done
echo flodl-changed; echo flodl-done
"""
)
_AS_USER = r"""
if [ "$(id -un)" = "$user" ]; then as_user() { sh -c "$1" </dev/null; }
elif [ "$(id -u)" = 0 ]; then as_user() { su -s /bin/sh -c "$1" "$user" </dev/null; }
else echo "The login is $(id -un), which cannot act for $user" >&2; exit 1; fi
"""
HOSTS_AT_ONCE = 32  # their lines must fit one argument of sh


@dataclass(frozen=True)
class Reply:
    """What a far end printed when it ran `script`."""

    host_keys: frozenset[str]
    changed: bool
    failure: str | None  # why the lines are not in place
    refused: str | None = None  # why the data key is not authorized
    private_key: str | None = None  # one that the account holds
    plain: tuple[str, ...] = ()  # the purposes whose keys got their fallback line
    kept: tuple[str, ...] = ()  # copies of our programs as somebody had edited them

    @classmethod
    def read(cls, stdout: str, stderr: str) -> Reply:
        def said(word: str) -> list[str]:
            return re.findall(rf"^flodl-{word}\b ?(.*?)\s*$", stdout, re.M)

        keys = frozenset(re.findall(rf"^flodl-host-key {_HOST_KEY}", stdout, re.M))
        if not said("done"):
            text = stderr.strip() or re.sub(r"(?m)^flodl-.*", "", stdout).strip() or "It ran no command."
            return cls(keys, False, quoted(text))
        refused, key = (next(iter(said(word)), None) for word in ("refused", "key"))
        plain = tuple(purpose for purpose in ("data", "tunnel") if said(purpose) == ["plain"])
        return cls(keys, bool(said("changed")), None, refused, key, plain, tuple(said("kept")))


def script(user: str, lines: Mapping[str, str], folder: str | None = None, *, check: bool) -> str:
    """The shell script that edits authorized_keys, for `sh -s` as the user or as root.

    `lines` gives each public key's line, and an empty one removes it. Data keys are confined to `folder`.
    """
    if not (lines or folder):
        return f"{_BEGIN}\n{_SHOW_HOST_KEYS}echo flodl-done\n"
    mode, relays = "check" if check else "apply", any(RELAY in line for line in lines.values())
    triples = [word for key, line in lines.items() for word in (key, line, fallback(line))]
    programs = {"FLODL_CONFINE": program("confine"), "FLODL_RELAY": program("relay")}
    exported = {"FLODL_FOLDER": folder or "", "FLODL_DATA": "", "FLODL_TUNNEL": "", **programs}
    steps = [
        _BEGIN,
        f"user={shlex.quote(user)} mode={mode}",
        *(f"export {name}={shlex.quote(value)}" for name, value in exported.items()),
        _SHOW_HOST_KEYS + _AS_USER + DECIDE,
        'decide_data; echo "flodl-data $FLODL_DATA"' if folder else "",
        'decide_tunnel; echo "flodl-tunnel $FLODL_TUNNEL"' if relays else "",
        f"as_user {shlex.quote(shlex.join(['sh', '-c', _EDIT, 'sh', mode, *triples]))}",
        "" if folder or any(lines.values()) else f"as_user '[ -e ~/{CONFINE} ]' || revoke_chroot",
    ]
    return "{\n" + "\n".join(steps) + "\n}\n"  # read whole, so that no command takes a part as its input


def login_arguments(cluster: Cluster, end: Mapping[str, Any]) -> list[str] | None:
    """The ssh arguments to log in as the far end's user. None if that is the host's own loopback."""
    host = cluster.host(end["via"]) if end["via"] else None
    if host and host.ssh:
        return ssh_arguments(cluster, replace(host.ssh, user=end["user"]))
    if names_loopback(end["host"]):
        return None
    return ssh_arguments(cluster, Ssh(end["host"], end["user"], end["port"]))


def over_ssh(arguments: Sequence[str], text: str) -> Reply:
    """Run the script through the control node's own ssh. It cannot be asked to accept an unknown host."""
    options = ["-o", "BatchMode=yes", "-o", "ConnectTimeout=10", *KEEPALIVE, *UNSHARED]
    command = ["ssh", "-T", *options, *arguments, "/bin/sh -s"]
    return Reply.read(*retry_dropped_login(lambda: _run(command, text), lambda printed: printed[1]))


def trusted_here(arguments: Sequence[str]) -> frozenset[str]:
    """The far end's host keys as the control node's known_hosts has them.

    The control node may be the far end itself, as a farm's controller is, and never have logged in there.
    """
    settings = dict(line.partition(" ")[::2] for line in _run(["ssh", "-G", *arguments])[0].splitlines())
    if "hostname" not in settings:
        return frozenset()
    host, port = settings["hostname"], settings["port"]
    name = settings.get("hostkeyalias") or (host if port == "22" else f"[{host}]:{port}")
    lists = [settings.get(f"{scope}knownhostsfile", "") for scope in ("user", "global")]
    # `ssh -G` prints a list of files without quotes, so only a space before a path parts them.
    files = {os.path.expanduser(file) for names in lists for file in re.split(r" (?=[/~])", names)}
    found = "".join(_run(["ssh-keygen", "-F", name, "-f", file])[0] for file in files if os.path.isfile(file))
    if not names_loopback(host) and any(map(is_ours, resolve(host))):
        found += "".join(f"{name} {read(file)}\n" for file in Path("/etc/ssh").glob("ssh_host_*_key.pub"))
    revoked = re.findall(rf"^@revoked\s+\S+\s+{_HOST_KEY}", found, re.M)
    return frozenset(re.findall(rf"^[^#@\s]\S*\s+{_HOST_KEY}", found, re.M)) - set(revoked)


def _run(command: Sequence[str], text: str = "") -> tuple[str, str]:
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        return "", f"It did not answer in {PATIENCE:g} s."
    except OSError as error:
        return "", f"{command[0]}: {error.strerror}"
    return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def doubted_hosts(cluster: Cluster, ends: Mapping[str, Sequence[Mapping[str, Any]]]) -> set[str]:
    """The hosts whose access the control node cannot confirm, and which must test it themselves.

    `ends` has each host's far ends, as the module `access` returns them.
    """
    sharing: dict[tuple[Any, ...], list[tuple[str, Mapping[str, Any]]]] = defaultdict(list)
    for name, theirs in ends.items():
        for end in theirs:
            sharing[end["host"], end["user"], end["port"], end["via"], end["folder"]].append((name, end))
    groups = [
        dict(users[start : start + HOSTS_AT_ONCE])
        for users in sharing.values()
        for start in range(0, len(users), HOSTS_AT_ONCE)
    ]
    return {name for group in groups for name in _doubted(cluster, group)}


def _doubted(cluster: Cluster, ends: Mapping[str, Mapping[str, Any]]) -> list[str]:
    first = next(iter(ends.values()))
    arguments = login_arguments(cluster, first)
    if arguments is None:
        return list(ends)
    lines = {key: line for end in ends.values() for key, line in end["lines"].items()}
    text = script(first["user"], lines, first["folder"], check=True)
    with ThreadPoolExecutor() as pool:
        trusted, reply = pool.submit(trusted_here, arguments), over_ssh(arguments, text)
    if reply.changed or reply.failure or reply.refused:
        return list(ends)
    host_keys = reply.host_keys | trusted.result()
    return [name for name, end in ends.items() if not (end["lines"] and host_keys <= set(end["trusted"]))]
