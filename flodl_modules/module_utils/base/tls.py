"""TLS contexts for a cluster's own connections. Each end trusts just the certificates that it is given."""

from __future__ import annotations

import contextlib
import os
import ssl
from dataclasses import dataclass, field
from typing import Iterator

SERVER_NAME = "cluster.flodl.invalid"  # tells these connections from HTTPS on a controller's port


@dataclass(frozen=True)
class Identity:
    """A certificate and its private key, in PEM."""

    certificate: str
    key: str = field(repr=False)

    def load_into(self, context: ssl.SSLContext) -> None:
        with _piped(self.certificate) as certificate, _piped(self.key) as key:
            context.load_cert_chain(certificate, key, password="")


@dataclass(frozen=True)
class Credentials:
    """What one end shows, and the certificate that every holder of the token shows."""

    own: Identity
    hosts: str

    @classmethod
    def from_json(cls, data: dict[str, str]) -> Credentials:
        return cls(Identity(data["certificate"], data["key"]), data["hosts"])

    def to_json(self) -> dict[str, str]:
        return {"certificate": self.own.certificate, "key": self.own.key, "hosts": self.hosts}

    def client_context(self) -> ssl.SSLContext:
        return self._mutual(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    def server_context(self) -> ssl.SSLContext:
        """Lets in hosts alone."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0
        return self._mutual(context)

    def _mutual(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_3  # which also hides both certificates
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.hosts)
        self.own.load_into(context)
        return context


def anonymous_context() -> ssl.SSLContext:
    """For open admission: a host with no token can encrypt, but can neither prove nor check anything."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@contextlib.contextmanager
def _piped(text: str) -> Iterator[str]:
    """A path to read `text` from. `ssl` takes only paths, and a key should not touch the disk."""
    reading, writing = os.pipe()
    try:
        with os.fdopen(writing, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
