"""A cluster's certificates. All follow from its token, byte for byte, so a clone needs nothing else.

They are self-signed and no authority: trusting one vouches for no other name or key.
"""

from __future__ import annotations

import functools
import hashlib
import ipaddress
from collections.abc import Sequence
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from flodl_modules.module_utils.base.proof import client_key
from flodl_modules.module_utils.base.tls import Credentials, Identity

_VALID = datetime(2000, 1, 1), datetime(9999, 12, 31)  # a host's clock may be wrong; a new token revokes


@functools.cache
def host_identity(token: str) -> Identity:
    return _self_signed("host", ed25519.Ed25519PrivateKey.from_private_bytes(_seed(token, "host")))


def command_identity(token: str) -> Identity:
    """It steers a controller and asks its model, but joins nothing and fetches no weights."""
    seed = _seed(client_key(token), "command")
    return _self_signed("command", ed25519.Ed25519PrivateKey.from_private_bytes(seed))


def command_credentials(token: str) -> Credentials:
    return Credentials(command_identity(token), host_identity(token).certificate)


def https_identity(token: str, names: Sequence[str]) -> Identity:
    """On P-256, as browsers take no Ed25519. One bit is dropped to stay below the curve's order."""
    seed = _seed(token, "https")
    key = ec.derive_private_key((int.from_bytes(seed, "big") >> 1) + 1, ec.SECP256R1())
    # Browsers refuse two certificates that share an issuer and a serial number.
    serial = int.from_bytes(hashlib.sha256(b"\0".join([seed, *map(str.encode, names)])).digest()[:16], "big")
    return _self_signed(f"{serial:032x}"[:8], key, [_general_name(name) for name in names], serial)


def _seed(secret: str, purpose: str) -> bytes:
    """Slow on purpose: whoever connects is shown a public key, and could try tokens against it."""
    salt = f"flodl-deploy/tls/1/{purpose}".encode()
    return Scrypt(salt=salt, length=32, n=1 << 14, r=8, p=1).derive(secret.strip().encode())


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _self_signed(
    role: str,
    key: ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey,
    names: Sequence[x509.GeneralName] = (),
    serial: int = 1,
) -> Identity:
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"flodl-deploy {role}")])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), serial, *_VALID)
    builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        usage = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH])
        signed = builder.add_extension(usage, critical=False).sign(
            key, hashes.SHA256(), ecdsa_deterministic=True
        )
    else:
        signed = builder.sign(key, None)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(signed.public_bytes(pem).decode(), private.decode())
