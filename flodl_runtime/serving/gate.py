"""The API key, which every caller of the OpenAI routes must have."""

from __future__ import annotations

import hmac
from collections.abc import Callable

from fastapi import Request

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.proof import api_key_check, client_key, default_api_key

from ..links.callers import caller_of


class Gate:
    def __init__(self, token: str, own_check: Callable[[], str | None]) -> None:
        """`own_check` stands for the user's own key, which replaces the default."""
        self._secret = client_key(token)
        self._own_check = own_check
        self._default_check = api_key_check(self._secret, default_api_key(self._secret))

    def accepts(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        offered, wanted = api_key_check(self._secret, key.strip()), self._own_check() or self._default_check
        return scheme.lower() == "bearer" and hmac.compare_digest(offered, wanted)

    def check(self, request: Request) -> None:
        authorization = request.headers.get("authorization", "")
        if not self.accepts(authorization):
            has_one = authorization.partition(" ")[2].strip()
            cause = "The API key is wrong." if has_one else "The request has no API key."
            fix = "Send the one that `fdl-deploy key` prints, as `Authorization: Bearer KEY`."
            raise refuse("wrong-api-key", cause, fix, permanent=True)
        caller_of(request).has_key = True
