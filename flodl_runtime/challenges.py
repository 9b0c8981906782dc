"""Challenges for clients. Each is signed rather than stored, so asking for many costs nothing."""

from __future__ import annotations

import hmac
import time
from collections.abc import Callable

from flodl_modules.module_utils.findings import Refusal, refuse
from flodl_modules.module_utils.proof import authorization, new_nonce, prove, verify

LIFETIME = 120


class Challenges:
    def __init__(self, key: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._key = key
        self._clock = clock
        self._began = clock()
        self._secret = new_nonce()  # a restart voids every challenge, as it forgets the used ones
        self._used: dict[str, int] = {}

    def issue(self) -> str:
        text = f"{self._now() + LIFETIME}.{new_nonce()}"
        return f"{text}.{prove(self._secret, 'challenge', text)}"

    def redeem(self, header: str, path: str, body: bytes, *, key: str | None = None) -> None:
        """Accept an Authorization header once. `key` stands in for the clients' one."""
        nonce = [*header.split(" "), ""][1]
        text, _, signature = nonce.rpartition(".")
        if not verify(signature, self._secret, "challenge", text):
            raise _stale("answers no challenge of this controller")
        now, expiry = self._now(), int(text.partition(".")[0])
        if expiry < now or nonce in self._used:
            raise _stale("answers a challenge that is used up or too old")
        expected = authorization(key or self._key, nonce, path, body)
        if not hmac.compare_digest(header.encode(), expected.encode()):
            raise refuse(
                "wrong-token",
                "The controller has a different token from this client.",
                "Use the token that the cluster was deployed with, or run `fdl-deploy up` with this one.",
                permanent=True,
            )
        self._used = {used: until for used, until in self._used.items() if until >= now}
        self._used[nonce] = expiry

    def _now(self) -> int:
        return int(self._clock() - self._began)


def _stale(why: str) -> Refusal:
    return refuse("bad-challenge", f"The request {why}.", "Get a new one from /challenge and send it again.")
