"""Proving that one holds a secret without sending it."""

from __future__ import annotations

import hashlib
import hmac
import secrets
from typing import Any

from .files import canonical


def new_nonce() -> str:
    return secrets.token_hex(16)


def prove(secret: str, purpose: str, *facts: Any) -> str:
    """HMAC-SHA256 of JSON values. A proof made for one purpose is worthless for another."""
    message = canonical(["flodl-deploy/1", purpose, *facts]).encode()
    return hmac.new(secret.encode(), message, hashlib.sha256).hexdigest()


def verify(proof: object, secret: str, purpose: str, *facts: Any) -> bool:
    if not isinstance(proof, str) or not proof.isascii():
        return False
    return hmac.compare_digest(proof, prove(secret, purpose, *facts))


def client_key(token: str) -> str:
    """The root of the keys that admit no node. The token cannot be had from it."""
    return prove(token.strip(), "client-key")


def default_api_key(key: str) -> str:
    """From the client key, which cannot be had from it: it opens the OpenAI routes and nothing else."""
    return "fdl-" + prove(key, "api-key")[:40]


def named_api_key(key: str, name: str, issued: int) -> str:
    """Like the default key. A name that is issued again gets another."""
    return f"fdl-{name}-" + prove(key, "named-api-key", name, issued)[:40]


def api_key_check(key: str, api_key: str) -> str:
    """What a controller is told of an API key. Without the client key, no guess can be tried against it."""
    return prove(key, "api-key-check", api_key)


def fingerprint(token: str) -> str:
    """Enough to tell two tokens apart in a log."""
    return prove(token.strip(), "fingerprint")[:8]
