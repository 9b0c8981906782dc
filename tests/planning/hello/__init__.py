"""The workload `hello`, as an example: each host answers HTTP with one text."""

from __future__ import annotations

from typing import Any

from flodl_deploy.config import Cluster, Host
from flodl_deploy.workloads.base import Standalone


class Hello(Standalone):
    def settings(self, cluster: Cluster, host: Host) -> dict[str, Any]:
        return {"port": cluster.settings["hello_port"], "text": cluster.settings["hello_text"]}


WORKLOAD = Hello()
