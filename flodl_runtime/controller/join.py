"""The /join route: one node's connection, from its challenge to its loss."""

from __future__ import annotations

from fastapi import WebSocket

from ..handshake import Door
from .admission import check_hello
from .cluster import Cluster
from .replan import take_up_plan


async def serve_node(cluster: Cluster, socket: WebSocket) -> None:
    take_up_plan(cluster)  # a node of a new release may dial before the next look
    config = cluster.config
    await Door(config.cluster, config.port, config.token, "addr").serve(
        socket,
        admit=lambda node, origin: cluster.admit(check_hello(cluster.config, node)),
        refused=cluster.history.refusals.note,
        hear=cluster.hear,
        remove=cluster.roll.remove,
    )
