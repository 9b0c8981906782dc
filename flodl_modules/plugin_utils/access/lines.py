"""The line of authorized_keys that lets one key do one thing."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Any

from ...module_utils.access.needs import Need
from ...module_utils.findings import WARNING, Finding, refuse

# sshd has no word for "listen nowhere" here. It lowers a request's case first, so none matches this.
_NO_LISTENING = 'permitlisten="NONE:1"'
_REFUSE = "echo This key may only read the declared source. >&2; exit 1"


def line_for(need: Need, public_key: str, cluster: str, host: str) -> str:
    options = ["restrict"]
    if need.purpose == "tunnel":
        options += ["port-forwarding", f'permitopen="{need.target}"', _NO_LISTENING]
    options.append('command="{}"'.format(_command(need).replace('"', '\\"')))
    return f"{','.join(options)} {line_end(public_key, cluster, host, need.purpose)}"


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
        return "false"
    if need.purpose == "data":
        return "internal-sftp -R"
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
        script = f'[ "{asked}" = {plain} ] && {serve}; {_REFUSE}'
    return f"sh -c {shlex.quote(script)}"  # whatever the login's shell is


def left_behind(grant: Mapping[str, Any]) -> Finding:
    end = grant["item"]
    cause = f"This host's lines stay at {end['user']}@{end['host']}: {grant['failure']}"
    fix = f"Their keys are destroyed. Its admin may delete the lines with {shlex.join(end['lines'])}."
    return Finding("far-line-left", cause, fix, WARNING)
