"""The user's own API key: where the file says it is, and reading it."""

from __future__ import annotations

import re

from flodl_modules.module_utils.base.findings import NOTICE, Finding, Refusal, refuse

from .document import Document
from .model import Cluster, TokenSource
from .tokens import Decrypt, named, opened

_MAKE_ONE = "Make one with `openssl rand -hex 24`, or remove the setting to use the default key."


def api_key_source(doc: Document) -> TokenSource | None:
    file, env = ("deploy", "api_key_file"), ("deploy", "api_key_env")
    if doc.given(*file) and doc.given(*env):
        doc.flag(env, "conflict", "deploy has both api_key_file and api_key_env.", "Keep one of the two.")
    if path := doc.path(*file):
        return TokenSource("file", f"{doc.place(*file)}: deploy.api_key_file", str(path))
    if name := doc.get(*env):
        return TokenSource("env", f"{doc.place(*env)}: deploy.api_key_env", name)
    return None


def own_api_key(cluster: Cluster, token: str | None = None, decrypt: Decrypt | None = None) -> str | None:
    """None where the file names none, and the default serves."""
    if cluster.api_key is None:
        return None
    try:
        key = opened(cluster.api_key, decrypt).strip()
    except Refusal as refusal:
        found = refusal.findings[0]
        if found.code == "token-locked":
            raise refuse("api-key-locked", found.cause, found.fix, permanent=True) from None
        raise refuse("api-key-missing", found.cause, _MAKE_ONE, permanent=True) from None
    if not re.fullmatch(r"[!-~]{16,256}", key):
        fault = "is not 16 to 256 ASCII characters with no space"
    elif key.lower() == token:
        fault = "is the cluster's token, with which any client could join as a node"
    else:
        return key
    raise refuse("api-key-invalid", f"{named(cluster.api_key)} {fault}.", _MAKE_ONE, permanent=True)


def api_key_findings(cluster: Cluster) -> list[Finding]:
    """A Vault left shut is only a notice."""
    try:
        own_api_key(cluster)
    except Refusal as refusal:
        found = refusal.findings[0]
        if found.code != "api-key-locked":
            return [found]
        return [Finding(found.code, f"{found.cause[:-1]}, so it was not checked.", found.fix, NOTICE)]
    return []
