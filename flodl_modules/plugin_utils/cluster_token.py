"""The token of an Ansible run. It is read where it is needed and never becomes a variable or a fact."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from ansible.errors import AnsibleError
from ansible.module_utils.parsing.convert_bool import boolean

from flodl_deploy.config import Cluster, check_token, declared_token, own_api_key, own_certificate
from flodl_deploy.config.credentials import EXAMPLE_TOKEN
from flodl_deploy.records import Records

from ..module_utils.base.findings import WARNING, Finding, refuse
from ..module_utils.base.tls import Identity
from .forecast import run_folder


def is_set(variables: Any, switch: str) -> bool:
    """`-e NAME=false` gives text."""
    try:
        return bool(boolean(variables.get(switch, False)))
    except TypeError:
        cause = f"{switch} is {variables[switch]!r}."
        raise refuse("bad-request", cause, "Give it true or false.", permanent=True) from None


def _decrypt(loader: Any, text: str) -> str:
    """With the run's Vault passwords. The round trip drops Ansible's tags, and refuses what is not UTF-8."""
    return str(loader.load(f"!vault {json.dumps(text)}")).encode().decode()


def given_token(cluster: Cluster, variables: Any, loader: Any) -> str | None:
    """The inventory's `flodl_token`, else the file's. None where neither names one."""
    try:
        hostvars = variables["hostvars"]
        theirs = (hostvars[host.name] for host in cluster.hosts if host.name in hostvars)
        tokens = {
            check_token(str(own["flodl_token"]), "flodl_token") for own in theirs if "flodl_token" in own
        }
        if len(tokens) > 1:
            cause = "Hosts have different values of flodl_token, and the controller admits only one."
            raise refuse("wrong-token", cause, "Set it once, for all hosts.", permanent=True)
        return tokens.pop() if tokens else declared_token(cluster, partial(_decrypt, loader))
    except AnsibleError as error:
        fix = "Pass --ask-vault-pass or --vault-password-file with the right password."
        raise refuse("token-locked", f"Cannot read the token: {error.message}", fix, permanent=True) from None


def records_of(cluster: Cluster, variables: Any) -> Records:
    records = Records.of(cluster)
    return records.for_check(run_folder()) if variables.get("ansible_check_mode") else records


def cluster_token(cluster: Cluster, variables: Any, loader: Any) -> str:
    given = given_token(cluster, variables, loader)
    if given == EXAMPLE_TOKEN and not cluster.traits.has_launcher:
        cause = "The token is floDl's public example token, so anyone could pose as a host of this cluster."
        raise refuse("token-public", cause, "Make one with `openssl rand -hex 16`.", permanent=True)
    if given:
        return given
    records = records_of(cluster, variables)
    return records.next_token() if is_set(variables, "flodl_new_token") else records.keep_token()


def given_api_key(cluster: Cluster, variables: Any, loader: Any) -> str | None:
    token = cluster_token(cluster, variables, loader)
    return own_api_key(cluster, token, partial(_decrypt, loader))


def given_certificate(cluster: Cluster, loader: Any) -> Identity | None:
    return own_certificate(cluster, partial(_decrypt, loader))


def token_warnings(cluster: Cluster, variables: Any, loader: Any) -> list[Finding]:
    """What the loader could not see, as it reads no secret."""
    if given_token(cluster, variables, loader) != EXAMPLE_TOKEN or any(
        n.code == "token-public" for n in cluster.notices
    ):
        return []
    cause = "The token is floDl's public example token, so anyone can join."
    return [Finding("token-public", cause, "Make one with `openssl rand -hex 16`.", WARNING)]
