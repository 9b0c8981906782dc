"""The /join route: one node's connection, from its hello to its loss."""

from __future__ import annotations

from fastapi import WebSocket

from ..handshake import Door
from .admission import check_hello
from .cluster import Cluster
from .replan import take_up_plan


async def serve_node(cluster: Cluster, socket: WebSocket) -> None:
    take_up_plan(cluster)  # a node of a new release may dial before the next look
    config = cluster.config
    await Door(config.cluster, config.port, "addr").serve(
        socket,
        admit=lambda node, origin: cluster.admit(check_hello(cluster.config, node)),
        refusals=cluster.history.refusals,
        hear=cluster.hear,
        remove=cluster.roll.remove,
    )
