"""The user's own HTTPS certificate and API key: where the file says they are, and reading them."""

from __future__ import annotations

import re
import ssl
from collections.abc import Callable
from datetime import UTC, datetime

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import NOTICE, Finding, Refusal, refuse
from flodl_modules.module_utils.base.tls import Identity

from .document import Document
from .model import Cluster, TokenSource
from .tokens import Decrypt, named, opened

CERTIFICATE_KEYS = ("deploy", "tls_cert_file"), ("deploy", "tls_key_file")
_MAX_BYTES = 32 << 10
_PEM_FIX = "Give a PEM certificate and its key, or remove both settings to use the cluster's own certificate."
_KEY_FIX = "Make one with `openssl rand -hex 24`, or remove the setting to use the default key."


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
