"""Makes a host's keys and known_hosts, and tries them. All of it runs as the service's user."""

from __future__ import annotations

import functools
import os
import subprocess
from pathlib import Path
from typing import Mapping, Sequence

from ..base import commands
from ..base.files import remove, sha256_file, write_atomically
from ..base.findings import WARNING, Finding, Refusal, refuse
from ..base.looks import read
from ..base.remote import farm_key_file, key_file, known_hosts_file, ssh_options
from .needs import Need
from .trial import TIMEOUT, gives_shell, require, try_data, try_source, try_tunnel


def public_keys(keys: Path, needs: Sequence[Need]) -> dict[str, str]:
    """By purpose, `type base64` of each key that exists and can be used."""
    return {need.purpose: key for need in needs if (key := public_key(key_file(keys, need.purpose)))}


def public_key(file: Path) -> str | None:
    return _public_key(file, read(file), file.stat().st_mode) if file.exists() else None


@functools.lru_cache(maxsize=None)
def _public_key(file: Path, content: str, mode: int) -> str | None:
    """ssh-keygen is asked again only when the content or the mode is new."""
    ended = commands.run([require("ssh-keygen"), "-y", "-P", "", "-f", str(file)], stall=TIMEOUT)
    return " ".join(ended.output.split()[:2]) if ended.ok else None


def ensure_keys(keys: Path, needs: Sequence[Need], *, check: bool) -> list[str]:
    """One key for each need. Returns what had to change, in words."""
    files = [key_file(keys, need.purpose) for need in needs]
    loose = [file for file in files if file.exists() and file.stat().st_mode & 0o077]
    for file in [] if check else loose:
        file.chmod(0o600)
    usable = public_keys(keys, needs)
    missing = [file for file in files if file.name not in usable and not (check and file in loose)]
    for file in [] if check else missing:
        generate_key(file)
    return [*(f"protect {file}" for file in loose), *map(making, missing)]


def ensure_farm_key(keys: Path, sha256: str | None, content: str | None, *, check: bool) -> list[str]:
    """Keep the key that has this digest, or none. Check mode needs no `content`."""
    file = farm_key_file(keys)
    present = sha256_file(file) if file.exists() else None
    if present == sha256 and not (present and file.stat().st_mode & 0o077):
        return []
    if not check and content:
        keys.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(file, content, 0o600)
    elif not check:
        remove(file)
    return [f"install the farm's key as {file}" if sha256 else f"remove {file}"]


def making(file: Path) -> str:
    return f"make the key {file}"


def generate_key(file: Path) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial, public = (file.with_name(f".{file.name}.partial{end}") for end in ("", ".pub"))
    remove(partial)
    command = [require("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(partial)]
    ended = commands.run(command, stall=TIMEOUT)
    if not ended.ok:
        raise refuse(
            "keygen-failed", f"ssh-keygen could not make {file}.", "See its output.", log=ended.output
        )
    write_atomically(file, partial.read_bytes(), 0o600)
    remove(partial)
    remove(public)


def remove_keys(keys: Path, *, check: bool) -> list[str]:
    if not keys.exists():
        return []
    if not check:
        remove(keys)
    return [f"remove {keys}"]


def ensure_known_hosts(
    keys: Path,
    needs: Sequence[Need],
    host_keys: Mapping[str, Sequence[str]],
    options: Sequence[str],
    *,
    check: bool,
) -> list[str]:
    """Trust `host_keys`, given by purpose. A far end with none given keeps those that it had."""
    learned: dict[str, set[str]] = {}
    for need in needs:
        if host_keys.get(need.purpose):
            learned.setdefault(_known_as(need, options), set()).update(host_keys[need.purpose])
    file = known_hosts_file(keys)
    before = read(file).splitlines()
    after = [line for line in before if line.partition(" ")[0] not in learned]
    after += [f"{name} {key}" for name, theirs in learned.items() for key in theirs]
    changed = {line.partition(" ")[0] for line in set(before) ^ set(after)}
    if changed and not check:
        keys.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(file, "".join(f"{line}\n" for line in sorted(after)))
    return [f"trust the host key of {name}" for name in sorted(changed)]


def trusted_keys(keys: Path) -> list[str]:
    return [line.partition(" ")[2] for line in read(known_hosts_file(keys)).splitlines()]


def _known_as(need: Need, options: Sequence[str]) -> str:
    """The name that ssh will look up, after this user's ssh config and options."""
    require("ssh")
    command = [*need.remote.ssh(options), "-G", "--", need.remote.login]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT, check=False
    )
    if done.returncode:
        cause = "ssh refuses its options or this user's ssh config."
        said = done.stderr.decode(errors="replace")
        raise refuse("bad-ssh-option", cause, "Correct join.ssh.options.", permanent=True, log=said.strip())
    settings = dict(line.partition(" ")[::2] for line in os.fsdecode(done.stdout).splitlines())
    host, port = settings["hostname"], settings["port"]
    return settings.get("hostkeyalias") or (host if port == "22" else f"[{host}]:{port}")


def try_access(
    keys: Path, need: Need, identity_file: str | None, options: Sequence[str], timeout: float = TIMEOUT
) -> list[Finding]:
    """What is wrong with this access, as a service would meet it."""
    chosen, beyond = ssh_options(keys, need.purpose, identity_file, options), []
    try:
        if need.purpose == "tunnel":
            try_tunnel(need.remote, chosen, need.target, timeout)
        elif need.purpose == "data":
            beyond = try_data(need.remote, chosen, timeout)
        else:
            try_source(need.target, need.remote, chosen, timeout)
    except Refusal as refusal:
        return list(refusal.findings)
    if identity_file:
        return []
    if not gives_shell(need.remote, chosen, timeout):
        return [_not_confined(need, beyond[1:])] if beyond else []
    cause = f"The key that this host uses for the {need.purpose} gets a shell at {need.remote.login}."
    fix = "Authorize only this host's own key there, with the options that the docs give."
    return [Finding("far-gives-shell", cause, fix, WARNING)]


def _not_confined(need: Need, private_keys: Sequence[str]) -> Finding:
    cause = f"The data key is not confined to {need.remote.path} at {need.remote.login}"
    fix = "Name an account that holds only the data, or have its admin give it a ChrootDirectory."
    if private_keys:
        fix = f"Have its admin delete the key's line from ~/.ssh/authorized_keys. {fix}"
        return Finding("far-holds-keys", f"{cause}, and can read ~/{private_keys[0]}.", fix)
    return Finding("far-not-confined", f"{cause}: it reads all that this account can.", fix, WARNING)
