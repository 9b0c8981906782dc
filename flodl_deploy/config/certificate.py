"""The user's own HTTPS certificate: where the file says it is, and reading it."""

from __future__ import annotations

import ssl
from datetime import UTC, datetime

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import NOTICE, Finding, Refusal, refuse
from flodl_modules.module_utils.base.tls import Identity

from .document import Document
from .model import Cluster, TokenSource
from .tokens import Decrypt, named, opened

CERTIFICATE_KEYS = ("deploy", "tls_cert_file"), ("deploy", "tls_key_file")
_MAX_BYTES = 32 << 10
_FIX = "Give a PEM certificate and its key, or remove both settings to use the cluster's own certificate."


def certificate_sources(doc: Document) -> tuple[TokenSource, ...]:
    """The chain's file and the key's, or neither."""
    given = [keys for keys in CERTIFICATE_KEYS if doc.path(*keys)]
    if len(given) == 1:
        doc.flag(given[0], "missing-key", "tls_cert_file and tls_key_file go together.", _FIX)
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
    """A Vault left shut is only a notice."""
    try:
        own_certificate(cluster)
    except Refusal as refusal:
        found = refusal.findings[0]
        if found.code != "certificate-locked":
            return [found]
        return [Finding(found.code, f"{found.cause[:-1]}, so it was not checked.", found.fix, NOTICE)]
    return []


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


def _invalid(cause: str, fix: str = _FIX) -> Refusal:
    return refuse("certificate-invalid", cause, fix, permanent=True)
