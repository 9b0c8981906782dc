"""Who may use the OpenAI routes: whoever has the API key, and programs on the controller's own host."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Callable

from fastapi import Request

from flodl_modules.module_utils.findings import refuse
from flodl_modules.module_utils.proof import api_key_check, client_key, default_api_key

_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.]+))(?::\d+)?")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class Gate:
    def __init__(self, token: str, own_check: Callable[[], str | None]) -> None:
        """`own_check` stands for the user's own key. That replaces the default, and is asked of everyone."""
        self._secret = client_key(token)
        self._own_check = own_check
        self._default_check = api_key_check(self._secret, default_api_key(self._secret))

    def check(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        offered, own = api_key_check(self._secret, key.strip()), self._own_check()
        if scheme.lower() == "bearer" and hmac.compare_digest(offered, own or self._default_check):
            return
        if own is None and _is_local(request):
            return
        cause = "The API key is wrong." if key.strip() else "The request has no API key."
        fix = "Send the one that `fdl-deploy key` prints, as `Authorization: Bearer KEY`."
        raise refuse("wrong-api-key", cause, fix, permanent=True)


def _is_local(request: Request) -> bool:
    """A connection from loopback may still speak for a stranger: a web page, or a proxy's client."""
    host = request.headers.get("host", "").lower()
    named = _HOST.fullmatch(host)
    return bool(
        request.client
        and _is_loopback(request.client.host)
        # A page whose own name has been pointed at 127.0.0.1 still sends that name.
        and named
        and (named["name"] == "localhost" or _is_loopback(named["name"] or named["v6"]))
        and request.headers.get("origin", f"http://{host}").lower() == f"http://{host}"
        and not any(name in request.headers for name in _PROXY_HEADERS)
        # A proxy left at its defaults may add no header, and show only by speaking HTTP/1.0.
        and request.scope["http_version"] != "1.0"
    )


def _is_loopback(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    # A socket that takes both families reports 127.0.0.1 as ::ffff:127.0.0.1.
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
