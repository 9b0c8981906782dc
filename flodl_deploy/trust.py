"""What an HTTPS client needs in order to trust a controller."""

from __future__ import annotations

import os
import ssl
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from flodl_modules.module_utils.files import write_atomically

_MARK = "\n# Added by fdl-deploy key\n"
_ADDRESSES = (x509.DNSName, x509.IPAddress)


def write_bundle(file: Path, chain: str) -> None:
    """The roots that this shell trusts, then the chain's own, as SSL_CERT_FILE replaces a program's roots."""
    usual = Path(ssl.get_default_verify_paths().cafile or certifi.where())  # SSL_CERT_FILE, if that is set
    roots = os.fsdecode(usual.read_bytes()).partition(_MARK)[0]
    own = [one for one in x509.load_pem_x509_certificates(chain.encode()) if one.issuer == one.subject]
    text = roots + _MARK + "".join(one.public_bytes(Encoding.PEM).decode() for one in own)
    write_atomically(file, os.fsencode(text), 0o644)


def name_in(chain: str, preferred: str) -> str:
    """A name that the certificate is valid for: `preferred`, unless it lists only others."""
    leaf = x509.load_pem_x509_certificates(chain.encode())[0]
    lists = [one.value for one in leaf.extensions if isinstance(one.value, x509.SubjectAlternativeName)]
    names = [str(name.value).lower() for names in lists for name in names if isinstance(name, _ADDRESSES)]
    if {preferred.lower(), f"*.{preferred.lower().partition('.')[2]}"} & set(names):
        return preferred
    return next((name for name in names if not name.startswith("*")), preferred)
