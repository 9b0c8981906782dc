"""Each host's part in the private network."""

from __future__ import annotations

from typing import Any

from flodl_modules.module_utils.network.settings import NetworkSettings

from ..config import Cluster


def network_settings(cluster: Cluster, name: str) -> dict[str, Any]:
    """One host's settings. They name no other spoke, so adding a host changes no other host's.

    `name` need not be in the file.
    """
    network, host = cluster.network, cluster.host(name)
    assert network and cluster.controller
    settings = NetworkSettings(
        cluster=cluster.name,
        host=name,
        subnet=network.subnet,
        port=network.port,
        mtu=network.mtu,
        hub=name == cluster.controller.host,
        endpoints=network.endpoints,
        address=host.address if host else None,
    )
    return settings.to_json()
