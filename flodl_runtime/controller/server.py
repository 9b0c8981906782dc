"""Starting the controller."""

from __future__ import annotations

import asyncio
import socket

import uvicorn

from flodl_modules.module_utils.address import join_address, listen
from flodl_modules.module_utils.model.architecture import parse_architecture

from ..process import log
from ..protocol import MAX_MESSAGE
from ..settings import Settings
from .api import build_app
from .cluster import Cluster
from .config import ControllerConfig
from .text import Codec


def main(settings: Settings) -> None:
    config = ControllerConfig.parse(settings)
    listener = listen(config.bind, config.port)
    # Connections inherit this. asyncio does not set it on a socket that it is handed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    codec = Codec(config.model_dir, config.context)
    layers = parse_architecture(codec.config).layers
    if config.stages[-1].layers[1] != layers:
        raise settings.wrong("stages", f"nodes that cover the model's {layers} layers")
    asyncio.run(_serve(config, codec, listener))


async def _serve(config: ControllerConfig, codec: Codec, listener: socket.socket) -> None:
    cluster = Cluster(config)
    server = uvicorn.Server(
        uvicorn.Config(
            build_app(cluster, codec),
            http="h11",
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE,
            ws_ping_interval=None,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=30,
        )
    )
    place, waiting = join_address(config.bind, config.port), ", ".join(cluster.missing())
    log.info("The controller of %s listens on %s and waits for %s.", config.cluster, place, waiting)
    await asyncio.gather(server.serve([listener]), cluster.keep_formed())
