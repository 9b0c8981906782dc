"""One cluster on one host: what every module that installs something is told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from .account import Account
from .entry import ACCOUNT_ARGUMENTS, account_of
from .isolate import on_behalf
from .layout import Layout

T = TypeVar("T")

SITE_ARGUMENTS = {
    **ACCOUNT_ARGUMENTS,
    "cluster": {"type": "str", "required": True},
    "host": {"type": "str", "required": True},
    "home": {"type": "str"},
}


@dataclass(frozen=True)
class Site:
    cluster: str
    host: str
    account: Account
    layout: Layout

    @classmethod
    def of(cls, module: Any) -> Site:
        account, cluster, host = account_of(module), module.params["cluster"], module.params["host"]
        return cls(cluster, host, account, Layout.of(account, module.params["home"], cluster, host))

    def do(self, work: Callable[[], T]) -> T:
        """Touch the cluster's files, as the user who owns them."""
        return on_behalf(self.account, work)

    def running(self) -> dict[str, dict[str, Any]]:
        return self.do(self.layout.running)
