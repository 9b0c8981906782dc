"""The cluster's token, API key and HTTPS certificate: where the file says they are, and reading them."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.diffs import MASK, SECRET_NAME, hide_url_secrets
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import NOTICE, WARNING, Finding, Refusal, refuse
from flodl_modules.module_utils.base.tls import Identity

from .layers import read_bytes
from .model import Cluster, TokenSource
from .schema import Document
from .syntax import Unreadable, decode, dotted, redact

EXAMPLE_TOKEN = "0123456789abcdef" * 2  # printed in floDl's own example file
_VAULT = "$ANSIBLE_VAULT;"
_IN_FILE = (("cluster", "controller", "join", "token"), ("join", "token"))
_MAKE_ONE = "Make one with `openssl rand -hex 16`."
_DIFFERENT = "Keep one source of the token, or give both the same."
_PUBLIC = "is floDl's public example token, so anyone can join."
Decrypt = Callable[[str], str]
CERTIFICATE_KEYS = ("deploy", "tls_cert_file"), ("deploy", "tls_key_file")
_MAX_BYTES = 32 << 10
_PEM_FIX = "Give a PEM certificate and its key, or remove both settings to use the cluster's own certificate."
_KEY_FIX = "Make one with `openssl rand -hex 24`, or remove the setting to use the default key."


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
    """The value without tokens, secrets in URLs, or the values of keys named like secrets."""
    known = [re.escape(source.value) for source in sources if source.kind == "text"]
    tokens = re.compile("|".join([*known, r"(?<=--token[ =])[0-9a-f]{32}"]), re.IGNORECASE)

    def mask(entry: Any, key: str, parent: str) -> Any:
        if isinstance(entry, dict):
            return {tokens.sub(MASK, name): mask(item, name, key) for name, item in entry.items()}
        if isinstance(entry, list):
            return [mask(item, key, parent) for item in entry]
        if entry is not None and (key == "token" or (parent == "env" and SECRET_NAME.search(key))):
            return MASK
        return hide_url_secrets(tokens.sub(MASK, entry)) if isinstance(entry, str) else entry

    return mask(value, "", "")


def certificate_sources(doc: Document) -> tuple[TokenSource, ...]:
    """The chain's file and the key's, or neither."""
    given = [keys for keys in CERTIFICATE_KEYS if doc.path(*keys)]
    if len(given) == 1:
        doc.flag(given[0], "missing-key", "tls_cert_file and tls_key_file go together.", _PEM_FIX)
    return tuple(
        TokenSource("file", f"{doc.place(*keys)}: {'.'.join(keys)}", str(doc.path(*keys))) for keys in given
    )


def certificate_digest(cluster: Cluster) -> str | None:
    """Changes when the user renews it."""
    return digest(_read(cluster.certificate[0], None)) if cluster.certificate else None


def own_certificate(cluster: Cluster, decrypt: Decrypt | None = None) -> Identity | None:
    """None where the file names none. It has been loaded as the controller will load it."""
    if not cluster.certificate:
        return None
    from cryptography import x509  # which most commands should not pay for

    chain, key = cluster.certificate
    text = _read(chain, None)
    try:
        leaf = x509.load_pem_x509_certificates(text.encode())[0]
    except ValueError:
        raise _invalid(f"{named(chain)} holds no PEM certificate.") from None
    if leaf.not_valid_after_utc < datetime.now(UTC):
        raise _invalid(f"{named(chain)} expired on {leaf.not_valid_after_utc:%Y-%m-%d}.", "Renew it.")
    identity = Identity(text, _read(key, decrypt))
    try:
        identity.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    except ssl.SSLError:
        raise _invalid(f"{named(key)} is not that certificate's key, or needs a passphrase.") from None
    return identity


def certificate_findings(cluster: Cluster) -> list[Finding]:
    return _findings(own_certificate, cluster, locked="certificate-locked")


def _read(source: TokenSource, decrypt: Decrypt | None) -> str:
    try:
        text = opened(source, decrypt).strip() + "\n"
    except Refusal as refusal:
        found = refusal.findings[0]
        if found.code == "token-locked":
            raise refuse("certificate-locked", found.cause, found.fix, permanent=True) from None
        raise _invalid(found.cause) from None
    if len(text.encode()) > _MAX_BYTES:
        raise _invalid(f"{named(source)} is larger than {_MAX_BYTES >> 10} KiB.")
    return text


def _invalid(cause: str, fix: str = _PEM_FIX) -> Refusal:
    return refuse("certificate-invalid", cause, fix, permanent=True)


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
        raise refuse("api-key-missing", found.cause, _KEY_FIX, permanent=True) from None
    if not re.fullmatch(r"[!-~]{16,256}", key):
        fault = "is not 16 to 256 ASCII characters with no space"
    elif key.lower() == token:
        fault = "is the cluster's token, with which any client could join as a node"
    else:
        return key
    raise refuse("api-key-invalid", f"{named(cluster.api_key)} {fault}.", _KEY_FIX, permanent=True)


def api_key_findings(cluster: Cluster) -> list[Finding]:
    return _findings(own_api_key, cluster, locked="api-key-locked")


def _findings(read: Callable[[Cluster], object], cluster: Cluster, *, locked: str) -> list[Finding]:
    """Why `read` refuses. A Vault without its password is only a notice."""
    try:
        read(cluster)
    except Refusal as refusal:
        found = refusal.findings[0]
        if found.code != locked:
            return [found]
        return [Finding(found.code, f"{found.cause[:-1]}, so it was not checked.", found.fix, NOTICE)]
    return []
