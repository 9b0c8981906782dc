"""What `status` prints of the workload `hello`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_deploy.cli.views import print_hosts


def is_good(state: Mapping[str, Any]) -> bool:
    return all(host["state"] == "joined" for host in state["hosts"])


def show(state: Mapping[str, Any]) -> None:
    print(f"{state['cluster']} {'answers' if is_good(state) else 'does not answer'} on every host")
    print_hosts(state)
