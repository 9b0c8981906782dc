"""The cluster's token: where the file says it is, reading it, and keeping it out of sight."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.findings import NOTICE, WARNING, Finding, Refusal, refuse

from .document import Document
from .layers import read_bytes
from .model import Cluster, TokenSource
from .syntax import decode
from .tree import MASK, Unreadable, dotted, hide_passwords, redact

EXAMPLE_TOKEN = "0123456789abcdef" * 2  # printed in floDl's own example file
_VAULT = "$ANSIBLE_VAULT;"
_IN_FILE = (("cluster", "controller", "join", "token"), ("join", "token"))
SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?)(_|$)", re.IGNORECASE)
_MAKE_ONE = "Make one with `openssl rand -hex 16`."
_DIFFERENT = "Keep one source of the token, or give both the same."
_PUBLIC = "is floDl's public example token, so anyone can join."
Decrypt = Callable[[str], str]


def check_token(text: str, where: str) -> str:
    """The token as 32 lower-case hex digits. `where` names its source in a refusal."""
    token = "" if text is None else str(text).strip().lower()
    if not token:
        raise refuse("token-empty", f"{where} is empty.", _MAKE_ONE, permanent=True)
    if not re.fullmatch(r"[0-9a-f]{32}", token):
        fault = f"has {len(token)} characters" if len(token) != 32 else "holds other characters"
        fix = _MAKE_ONE + ("" if isinstance(text, str) else " Quote it, or it is read as a number.")
        raise refuse("token-invalid", f"{where} is not 32 hex digits: it {fault}.", fix, permanent=True)
    return token


def token_sources(doc: Document) -> tuple[TokenSource, ...]:
    """Every source that the file names. Those in plain text are compared at once."""
    sources, plain = [], {}
    for keys in _IN_FILE:
        if text := doc.get(*keys):
            sources.append(TokenSource("text", f"{doc.place(*keys)}: {dotted(keys)}", text))
            if not text.startswith(_VAULT):
                plain[keys] = text.lower()
    if len(set(plain.values())) > 1:
        cause = f"join.token differs from the controller's at {doc.place(*_IN_FILE[0])}: no agent could join."
        doc.flag(_IN_FILE[1], "token-mismatch", cause, _DIFFERENT)
    for keys in (keys for keys, text in plain.items() if text == EXAMPLE_TOKEN):
        doc.flag(keys, "token-public", f"{dotted(keys)} {_PUBLIC}", _MAKE_ONE, WARNING)
    if name := doc.get("deploy", "token_env"):
        sources.append(TokenSource("env", f"{doc.place('deploy', 'token_env')}: deploy.token_env", name))
    if path := doc.path("deploy", "token_file"):
        sources.append(
            TokenSource("file", f"{doc.place('deploy', 'token_file')}: deploy.token_file", str(path))
        )
    return tuple(sources)


def declared_token(cluster: Cluster, decrypt: Decrypt | None = None) -> str | None:
    """The token that the file names, or None where it names none. All its sources must agree."""
    tokens, findings = _read_all(cluster.tokens, decrypt)
    if findings:
        raise Refusal(findings, permanent=True)
    return next(iter(tokens.values()), None)


def token_findings(cluster: Cluster, decrypt: Decrypt | None = None) -> list[Finding]:
    """What reading the token shows, beyond the loader's notices. A Vault left shut is only a notice."""
    tokens, findings = _read_all(cluster.tokens, decrypt)
    for index, finding in enumerate(findings):
        if finding.code == "token-locked" and decrypt is None:
            cause = finding.cause.removesuffix(".") + ", so it was not checked."
            findings[index] = Finding(finding.code, cause, finding.fix, NOTICE)
    for source, token in tokens.items():
        if token == EXAMPLE_TOKEN and source.value.lower() != token:
            findings.append(Finding("token-public", f"{named(source)} {_PUBLIC}", _MAKE_ONE, WARNING))
    return findings


def _read_all(
    sources: Iterable[TokenSource], decrypt: Decrypt | None
) -> tuple[dict[TokenSource, str], list[Finding]]:
    tokens: dict[TokenSource, str] = {}
    findings: list[Finding] = []
    for source in sources:
        try:
            tokens[source] = check_token(opened(source, decrypt), named(source))
        except Refusal as refusal:
            findings += refusal.findings
            continue
        first = next(iter(tokens))
        if tokens[source] != tokens[first]:
            cause = f"{named(source)} gives another token than {named(first)}."
            findings.append(Finding("token-mismatch", cause, _DIFFERENT))
    return tokens, findings


def named(source: TokenSource) -> str:
    return source.where if source.kind == "text" else f"{source.where} ({redact(source.value)})"


def opened(source: TokenSource, decrypt: Decrypt | None) -> str:
    text = _stored(source).strip()
    text = re.sub(r"\A(\w+: *)?!vault *\|\s*", "", text)  # as `ansible-vault encrypt_string` prints it
    if not text.startswith(_VAULT):
        return text
    fix = "Give the password with --ask-vault-pass or --vault-password-file when you deploy."
    if decrypt is None:
        raise refuse("token-locked", f"{named(source)} is encrypted with Ansible Vault.", fix)
    try:
        return decrypt("\n".join(line.strip() for line in text.splitlines()))
    except Exception:  # the caller's library: its errors are not ours to name, and may quote the secret
        raise refuse(
            "token-locked", f"{named(source)} cannot be decrypted with Vault's password.", fix
        ) from None


def _stored(source: TokenSource) -> str:
    if source.kind == "text":
        return source.value
    if source.kind == "env":
        if source.value not in os.environ:
            fix = f"Export {source.value} with the token as its value. {_MAKE_ONE}"
            raise refuse("token-missing", f"{named(source)} is not set.", fix)
        return os.environ[source.value]
    try:
        return decode(read_bytes(Path(source.value), 1 << 16), Path(source.value))
    except OSError as error:
        fix = "Correct the path, or write the output of `openssl rand -hex 16` there, with mode 0600."
        raise refuse("token-missing", f"{named(source)} cannot be read: {error.strerror}.", fix) from None
    except Unreadable:
        raise refuse("token-invalid", f"{named(source)} is not text.", _MAKE_ONE) from None


def masked(value: Any, sources: Iterable[TokenSource]) -> Any:
    """The value without tokens, passwords in URLs, or the values of keys named like secrets."""
    known = [re.escape(source.value) for source in sources if source.kind == "text"]
    tokens = re.compile("|".join([*known, r"(?<=--token[ =])[0-9a-f]{32}"]), re.IGNORECASE)

    def mask(entry: Any, key: str, parent: str) -> Any:
        if isinstance(entry, dict):
            return {tokens.sub(MASK, name): mask(item, name, key) for name, item in entry.items()}
        if isinstance(entry, list):
            return [mask(item, key, parent) for item in entry]
        if entry is not None and (key == "token" or (parent == "env" and SECRET_NAME.search(key))):
            return MASK
        return hide_passwords(tokens.sub(MASK, entry)) if isinstance(entry, str) else entry

    return mask(value, "", "")
