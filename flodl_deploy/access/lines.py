"""The line of authorized_keys that lets one key do one thing."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Any

from flodl_modules.module_utils.access.needs import Need
from flodl_modules.module_utils.base.findings import WARNING, Finding, refuse

from .confinement import CONFINE, RELAY

# sshd has no word for "listen nowhere" here. It lowers a request's case first, so none matches this.
_NO_LISTENING = 'permitlisten="NONE:1"'
_PYTHON = "python3 -IS ~/"
_REFUSE = "echo This key may only read the declared source. >&2; exit 1"


def line_for(need: Need, public_key: str, cluster: str, host: str) -> str:
    command = _command(need).replace('"', '\\"')
    return f'restrict,command="{command}" {line_end(public_key, cluster, host, need.purpose)}'


def fallback(line: str) -> str:
    """The line for a far end that cannot run our programs. It is the same line where that runs none."""
    options, _, key = line.rpartition('" ')
    if options.startswith(f'restrict,command="{_PYTHON}{CONFINE} '):
        return f'restrict,command="internal-sftp -R" {key}'
    if options.startswith(f'restrict,command="{_PYTHON}{RELAY} '):
        target = options.rpartition(" ")[2].strip("'")
        return f'restrict,port-forwarding,permitopen="{target}",{_NO_LISTENING},command="false" {key}'
    return line


def line_end(public_key: str, cluster: str, host: str, purpose: str) -> str:
    """The key and its comment, which only this host's own line has."""
    if not re.fullmatch(r"ssh-ed25519 [A-Za-z0-9+/]{68}", public_key):
        cause = f"The {purpose} key of {host} is not an Ed25519 key."
        raise refuse("bad-key", cause, "Remove the file, and deploy again.", permanent=True)
    return f"{public_key} {comment_of(cluster, host, purpose)}"


def comment_of(cluster: str, host: str, purpose: str) -> str:
    return re.sub(r"[^\w.:-]", "_", f"flodl-deploy:{cluster}:{host}:{purpose}")


def _command(need: Need) -> str:
    if need.purpose == "tunnel":
        return f"{_PYTHON}{RELAY} {shlex.quote(need.target)}"
    if need.purpose == "data":
        return f"{_PYTHON}{CONFINE} {shlex.quote(need.remote.path)}"
    path = need.remote.path
    if need.target.startswith("git+"):
        path = path[1:] if path.startswith("/~") else path
        asked = "git-upload-pack '{}'".format(re.sub("(['!])", r"'\\\1'", path))  # as git quotes it
        serve = f"exec git -c uploadpack.allowReachableSHA1InWant=true upload-pack {shlex.quote(path)}"
        script = f'[ "$SSH_ORIGINAL_COMMAND" = {shlex.quote(asked)} ] && {serve}; {_REFUSE}'
    else:
        # rrsync reads every path as relative to its folder, and the client asks for the absolute one.
        path, command = path.rstrip("/"), "SSH_ORIGINAL_COMMAND"
        asked = f'$(printf %s "${{{command}#* . }}" | tr -d \\\\\\\\)'
        plain = shlex.quote(path.replace("\\", "") + "/")
        serve = f'{command}="${{{command}%% . *}} . ./" exec rrsync -ro -no-lock {shlex.quote(path)}'
        # rrsync lets these options follow a link out of the tree.
        stays = f"case ${{{command}%% . *}} in *--copy-*|*--files-from*) false; esac"
        tree = f"tree=$(cd {shlex.quote(path)} && pwd -P)"
        apart = 'case $(cd ~/.ssh && pwd -P)/ in "${tree%/}"/*) echo The source holds .ssh. >&2; false; esac'
        script = f'[ "{asked}" = {plain} ] && {stays} && {tree} && {apart} && {serve}; {_REFUSE}'
    return f"sh -c {shlex.quote(script)}"  # whatever the login's shell is


def left_behind(grant: Mapping[str, Any]) -> Finding:
    end = grant["item"]
    cause = f"This host's lines stay at {end['user']}@{end['host']}: {grant['failure']}"
    fix = f"Their keys are destroyed. Its admin may delete the lines with {shlex.join(end['lines'])}."
    return Finding("far-line-left", cause, fix, WARNING)
