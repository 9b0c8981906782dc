"""Who is at the other end of a connection to a controller, and what that allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from flodl_modules.module_utils.base.address import is_public
from flodl_modules.module_utils.base.findings import refuse

HOST, COMMAND = "host", "command"


@dataclass(eq=False)
class Caller:
    ip: str
    https: bool = False
    cluster_tls: bool = False  # one of the cluster's own connections, with or without a certificate
    role: str | None = None  # what its certificate proves
    has_key: bool = False
    is_member: bool = False
    is_answered: Callable[[], bool] = bool  # whether a whole request of its own is being answered

    @property
    def is_known(self) -> bool:
        return bool(self.role or self.has_key or self.is_member)

    @property
    def is_exposed(self) -> bool:
        """Whether it sends plain text across the internet."""
        return not (self.https or self.cluster_tls) and is_public(self.ip)


def caller_of(request: HTTPConnection) -> Caller:
    caller: Caller = request.scope["state"]["caller"]
    return caller


def require(request: HTTPConnection, *roles: str) -> None:
    if caller_of(request).role not in roles:
        cause = f"{request.scope['path'][:40]!r} is only for the cluster's own {' and '.join(roles)}s."
        raise refuse("no-credentials", cause, "Use `fdl-deploy`, or the API under /v1.", permanent=True)
