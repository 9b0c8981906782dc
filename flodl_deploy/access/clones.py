"""Keys that all clones of an image share. No playbook reaches a clone, so they are made here."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flodl_modules.module_utils.access.keys import generate_key, public_key
from flodl_modules.module_utils.access.needs import Need, needs_of
from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse

from ..config import Cluster, Join
from .far_end import login_arguments, over_ssh, script
from .lines import fallback, line_for, refusal, warnings


@dataclass(frozen=True)
class Authorized:
    key: Path
    login: str
    changed: bool
    warnings: list[Finding]


def authorize_clones(cluster: Cluster, folder: Path, *, withdraw: bool) -> Iterator[Authorized]:
    """Make and authorize the keys in `folder`, each named as the clone's input that takes it."""
    join = cluster.join or Join()
    if cluster.farm and join.ssh and (shared := cluster.farm.key_for(join.ssh.identity_file)):
        cause = f"The clones of a farm use its key, which `fdl join-config {cluster.farm.name}` authorizes."
        raise refuse("bad-request", cause, f"Give each clone {shared} as its input `key`.", permanent=True)
    needs = _needs(join)
    if not needs:
        cause = f"A clone of {cluster.path} logs in nowhere, so it needs no key."
        raise refuse("bad-request", cause, "Give it only the token.", permanent=True)
    for need in needs:
        file, far = folder / f"{need.purpose}_key", need.remote
        user = far.user or cluster.host_defaults.user
        if not user:
            cause = f"The file does not say as whom a clone logs in to {far.host}."
            raise refuse("bad-value", cause, "Name the user there, or set deploy.user.", permanent=True)
        if not (file.exists() or withdraw):
            generate_key(file)
        key = public_key(file)
        if key is None:
            fix = "Name the folder of the keys. Each must have mode 0600 and no passphrase."
            raise refuse("bad-key", f"{file} is no usable private key.", fix, permanent=True)
        line, login = line_for(need, key, cluster.name, "clones"), f"{user}@{far.host}"
        via = far.host if cluster.host(far.host) and not far.port else None
        data = far.path if need.purpose == "data" and not withdraw else None
        end = {"host": far.host, "user": user, "port": far.port, "via": via, "folder": data}
        arguments = login_arguments(cluster, end)
        reply = arguments and over_ssh(
            arguments, script(user, {key: "" if withdraw else line}, data, check=False)
        )
        if not reply or reply.failure:
            cause = f"Cannot edit the keys of {login}: {reply.failure if reply else 'it is the clone itself'}"
            added = "add this line, if that account serves nothing else or has a ChrootDirectory"
            fix = f"Have its admin {'delete this line' if withdraw else added}:\n{fallback(line)}"
            raise refuse("far-login-refused", cause, fix)
        if reply.refused:
            raise Refusal([refusal(end, reply.refused, reply.private_key)])
        yield Authorized(file, login, reply.changed, warnings(login, reply.plain))


def _needs(join: Join) -> list[Need]:
    """The logins that a clone needs. A git source needs none, as it is baked in."""
    ssh, source = join.ssh, join.source.from_ if join.source else ""
    hop = ssh and (join_address(ssh.target, ssh.port) if ssh.port else ssh.target)
    return needs_of(
        {
            "tunnel": f"{ssh.user}@{hop}" if ssh and ssh.user else hop,
            "controller": join.controller,
            "data_source": join.data_source,
            "source": source if source.startswith("rsync://") else None,
        }
    )
