"""The /join route: one node's connection, from its challenge to its loss."""

from __future__ import annotations

from fastapi import WebSocket

from ..handshake import Door
from .admission import check_hello
from .cluster import Cluster


async def serve_node(cluster: Cluster, socket: WebSocket) -> None:
    config = cluster.config
    await Door(config.cluster, config.port, config.token, "addr").serve(
        socket,
        admit=lambda node, origin: cluster.admit(check_hello(cluster.config, node)),
        refused=cluster.note_refusal,
        hear=cluster.hear,
        remove=cluster.remove,
    )
