"""Notes how a deploy reached the controller, so that `generate` needs neither Ansible nor Vault."""

from __future__ import annotations

import shlex
from typing import Any

from ansible import context

from flodl_deploy.records import Records, origin_of
from flodl_runtime.links.certificates import https_identity

from .action import ClusterAction
from .cluster_token import cluster_token, given_api_key, given_certificate, is_set


def keep_access(action: ClusterAction, *, unproven: bool = False) -> None:
    """`unproven` is for a version that has yet to come up."""
    cluster = action.cluster
    assert cluster.controller
    token, records = cluster_token(cluster, action.variables, action._loader), Records.of(cluster)
    first, *standby = (_login(action, one.host) for one in cluster.controller.each)
    api_key = given_api_key(cluster, action.variables, action._loader)
    https = given_certificate(cluster, action._loader) or https_identity(token, cluster.controller.names)
    if unproven:
        records.begin_switch()
    records.keep_access(
        first["ssh"], first["python"], token, api_key, https.certificate, origin_of(cluster), *standby
    )
    if not unproven:
        records.end_switch(token if is_set(action.variables, "flodl_new_token") else None)


def _login(action: ClusterAction, name: str) -> dict[str, Any]:
    ssh = None if action.fact(name, "ansible_connection") == "local" else _ssh_arguments(action, name)
    return {"host": name, "ssh": ssh, "python": (action.fact(name, "flodl_survey") or {}).get("python")}


def _ssh_arguments(action: ClusterAction, name: str) -> list[str]:
    def setting(*names: str, flag: str = "") -> Any:
        values = (action.fact(name, f"ansible_{spelling}") for spelling in names)
        return next(filter(None, values), context.CLIARGS.get(flag))

    extra = setting("ssh_extra_args", flag="ssh_extra_args")
    arguments = shlex.split(f"{setting('ssh_common_args') or ''} {extra or ''}")
    for option, value in (
        ("-l", setting("ssh_user", "user", flag="remote_user")),
        ("-p", setting("ssh_port", "port")),
        ("-i", setting("ssh_private_key_file", "private_key_file", flag="private_key_file")),
    ):
        arguments += [option, str(value)] if value else []
    return [*arguments, "--", setting("ssh_host", "host") or name]
