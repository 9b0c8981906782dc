"""The authorized_keys line that lets one key do one thing, and the findings about such lines.

The shell functions here run on the far end, where they install our programs and choose each line's form.
"""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from flodl_modules.module_utils import access
from flodl_modules.module_utils.access.needs import Need
from flodl_modules.module_utils.base.findings import WARNING, Finding, refuse

CONFINE, RELAY = ".ssh/flodl-confine.py", ".ssh/flodl-relay.py"  # in the far user's home

# A copy of a program ends in the digest of the rest, which tells whether it is still as we wrote it.
# These take the path, the text and the mode.
FILES = r"""
is_current() { [ -f "$1" ] && [ "$(cat "$1")" = "$2" ]; }
keep_if_edited() {
    [ -e "$1" ] || return 0
    [ "# $(sed '$d' "$1" | sha256sum | cut -c1-64)" != "$(tail -n1 "$1")" ] || return 0
    kept=$(mktemp "$1.edited.XXXXXX") && cp "$1" "$kept" && echo "flodl-kept $kept"
}
install_program() {
    ! is_current "$1" "$2" || return 0
    keep_if_edited "$1" && printf '%s\n' "$2" >"$1.$$" && chmod "$3" "$1.$$" &&
        { sync "$1.$$" 2>/dev/null || true; mv -f "$1.$$" "$1"; }
}
remove_program() { [ ! -e "$1" ] || { keep_if_edited "$1" && rm -f "$1"; }; }
"""

# Prints the account's private keys, and fails if it cannot search. The data itself is not searched.
_FIND_KEYS = r"""
cd || exit 1
matching() { find -L "$2" -maxdepth 3 -type f -size -64 -exec grep -lE -e "$1" {} + 2>/dev/null; }
[ "$(id -u)" != 0 ] || { echo /etc/ssh; exit; }
[ -n "$(matching . /etc/nsswitch.conf; matching . /etc/group)" ] || exit 1
for name in .flodl/clusters/* .gnupg/private-keys-v1.d/*; do [ ! -e "$name" ] || echo "$PWD/$name"; done
for name in .[!.]* *; do
    case $name in
        .*) ;;
        *) [ -f "$name" ] || { [ ! "$FLODL_FOLDER" -ef "$name" ] && [ ! "$FLODL_FOLDER" -ef . ]; } || continue
    esac
    matching '^(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)|"private_key":' "$PWD/$name"
done
true
"""

_TRY = r"""
python3 -IS -c "$FLODL_CONFINE" --try "$FLODL_FOLDER" 2>/dev/null | grep . ||
    echo "none there is no python3 of version 3.8 or newer"
"""

# Needs `user`, `mode` and `as_user`. Sets FLODL_DATA and FLODL_TUNNEL to the form of each line: `confined`,
# `plain`, or `held`, which keeps a confined line and removes any other.
DECIDE = rf"""{FILES}
uid=$(id -u "$user") roots_copy=/etc/ssh/flodl-confine-$uid rule=/etc/sudoers.d/zz-flodl-confine-$uid
try() {{ as_user {shlex.quote(_TRY)}; }}
sshd_says() {{
    [ "$(id -u)" = 0 ] && PATH=$PATH:/usr/sbin sshd -T -C "user=$user,host=localhost,addr=127.0.0.1" \
        2>/dev/null | grep "^$1 " | grep -qv "^$1 none$"
}}
grant_chroot() {{
    install_program "$roots_copy" "$FLODL_CONFINE" 755 &&
        echo "#$uid ALL=(root) NOPASSWD: $roots_copy" >"$rule.$$" &&
        chmod 440 "$rule.$$" && PATH=$PATH:/usr/sbin visudo -cqf "$rule.$$" && mv -f "$rule.$$" "$rule"
    rm -f "$rule.$$"
}}
revoke_chroot() {{
    [ "$(id -u)" = 0 ] && [ -e "$roots_copy" ] || return 0
    [ "$mode" = check ] || {{ rm -f "$rule"; remove_program "$roots_copy"; }}
}}
use_root() {{
    case $way in landlock* | none* | sudo*) ;; *) return ;; esac
    [ "$(id -u)" = 0 ] && [ "$uid" != 0 ] && [ -d /etc/sudoers.d ] && [ -x /usr/bin/python3 ] || return
    command -v sudo >/dev/null || return
    ! is_current "$roots_copy" "$FLODL_CONFINE" || [ ! -e "$rule" ] || return
    if [ "$mode" = check ]; then
        /usr/bin/python3 -IS -c "$FLODL_CONFINE" --try /etc | grep -q ^chroot || return
        way=sudo
    else
        grant_chroot
        way=$(try)
    fi
    case $way in sudo*) echo flodl-changed ;; *) revoke_chroot ;; esac
}}
runs_commands() {{
    shell=$(getent passwd "$user" 2>/dev/null | cut -d: -f7)
    way="none its shell, $shell, runs no command"
    case $shell in */nologin | */false | */git-shell) return 1; esac
    way="none sshd_config forces another command"
    ! sshd_says forcecommand
}}
decide_tunnel() {{
    FLODL_TUNNEL=plain
    runs_commands && ! sshd_says chrootdirectory || return
    as_user "python3 -ISc '(x := 1)'" 2>/dev/null && FLODL_TUNNEL=confined
}}
decide_data() {{
    FLODL_DATA=plain
    ! sshd_says chrootdirectory || return
    ! runs_commands || {{ way=$(try); use_root; }}
    case $way in
        unreadable*) FLODL_DATA=held; echo "flodl-refused $way"; return ;;
        none*) ;;
        *home) FLODL_DATA=confined ;;
        *) FLODL_DATA=confined; return
    esac
    keys=$(as_user {shlex.quote(_FIND_KEYS)}) || keys="(its find cannot search for them)"
    [ -z "$keys" ] || {{ FLODL_DATA=held; echo "flodl-refused $way"; echo "flodl-key $keys" | head -n1; }}
}}
"""
# sshd has no word for "listen nowhere" here. It lowers a request's case first, so none matches this.
_NO_LISTENING = 'permitlisten="NONE:1"'
_PYTHON = "python3 -IS ~/"
_REFUSE = "echo This key may only read the declared source. >&2; exit 1"


def line_for(need: Need, public_key: str, cluster: str, host: str) -> str:
    """The line that restricts this key to its need's one command."""
    command = _command(need).replace('"', '\\"')
    return f'restrict,command="{command}" {line_end(public_key, cluster, host, need.purpose)}'


def line_end(public_key: str, cluster: str, host: str, purpose: str) -> str:
    """The key and its comment, which only this host's own line has."""
    if not re.fullmatch(r"ssh-ed25519 [A-Za-z0-9+/]{68}", public_key):
        cause = f"The {purpose} key of {host} is not an Ed25519 key."
        raise refuse("bad-key", cause, "Remove the file, and deploy again.", permanent=True)
    return f"{public_key} {comment_of(cluster, host, purpose)}"


def comment_of(cluster: str, host: str, purpose: str) -> str:
    return re.sub(r"[^\w.:-]", "_", f"flodl-deploy:{cluster}:{host}:{purpose}")


def _command(need: Need) -> str:
    """The forced command of a key."""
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


def fallback(line: str) -> str:
    """The line for a far end that cannot run our programs. It is the same line where that runs none."""
    options, _, key = line.rpartition('" ')
    if options.startswith(f'restrict,command="{_PYTHON}{CONFINE} '):
        return f'restrict,command="internal-sftp -R" {key}'
    if options.startswith(f'restrict,command="{_PYTHON}{RELAY} '):
        target = options.rpartition(" ")[2].strip("'")
        return f'restrict,port-forwarding,permitopen="{target}",{_NO_LISTENING},command="false" {key}'
    return line


@cache
def program(name: str) -> str:
    """The text of one of our programs for a far end, with its digest as the last line."""
    text = Path(access.__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    return f"{text}# {hashlib.sha256(text.encode()).hexdigest()}"


def warnings(login: str, plain: Collection[str]) -> list[Finding]:
    """The warning on a tunnel key, if it is among the `plain` ones, which run no program of ours.

    There is none on a data key here: a host tests that one itself.
    """
    cause = f"{login} cannot run our relay, so the tunnel's key forwards ports and can create Unix sockets."
    fix = "Give it python3 and a shell, or set `AllowStreamLocalForwarding no` in its sshd_config."
    return [Finding("far-not-confined", cause, fix, WARNING)] if "tunnel" in plain else []


def refusal(end: Mapping[str, Any], said: str, key: str | None) -> Finding:
    """Why a data key is not authorized. `said` is the confinement test's outcome, `key` a private key."""
    login, folder, (outcome, _, why) = f"{end['user']}@{end['host']}", end["folder"], said.partition(" ")
    if outcome == "unreadable":
        fix = "Check that it exists, and that the login may read it."
        return Finding("far-access-denied", f"{login} cannot serve {folder}: {why}.", fix)
    if outcome == "none":
        cause = f"The data key cannot be confined to {folder} at {login} ({why})."
        fix = "Or give that machine python3, and user namespaces, Landlock, or sudo and a login as root."
    else:
        cause = f"The data folder {folder} holds the home folder of {login}."
        fix = "Or move the data into a folder of its own."
    cause += f" The account holds private keys, as in {key}, so the key is not authorized."
    account = (
        "Make an account that holds only the data: run `sudo useradd --create-home flodl-data` there, let it"
        " read the data, let the control node log in to it, and name it in data_source."
    )
    return Finding("far-holds-keys", cause, f"{account} {fix}")


def left_behind(grant: Mapping[str, Any]) -> Finding:
    """The warning that a host's lines could not be removed from a far end."""
    end = grant["item"]
    cause = f"This host's lines stay at {end['user']}@{end['host']}: {grant['failure']}"
    fix = f"Their keys are destroyed. Its admin may delete the lines with {shlex.join(end['lines'])}."
    return Finding("far-line-left", cause, fix, WARNING)
