"""Starting the controller."""

from __future__ import annotations

import asyncio
import socket

from flodl_modules.module_utils.address import join_address
from flodl_modules.module_utils.model.architecture import Architecture

from ..process import log
from ..settings import Settings
from ..web import open_port, serve
from .api import build_app
from .cluster import Cluster
from .config import ControllerConfig
from .replan import keep_to_plan
from .text import Codec


def main(settings: Settings) -> None:
    config = ControllerConfig.parse(settings)
    listener = open_port(config.bind, config.port)
    codec = Codec(config.model_dir, config.context)
    arch = settings.section("model").architecture(codec.config)
    if config.chain and config.chain[-1].layers[1] != arch.layers:
        raise settings.wrong("stages", f"nodes that cover the model's {arch.layers} layers")
    asyncio.run(_serve(config, arch, codec, listener))


async def _serve(config: ControllerConfig, arch: Architecture, codec: Codec, listener: socket.socket) -> None:
    cluster = Cluster(config, arch)
    place, waiting = join_address(config.bind, config.port), ", ".join(cluster.missing()) or "nodes"
    log.info("The controller of %s listens on %s and waits for %s.", config.cluster, place, waiting)
    await asyncio.gather(
        serve(build_app(cluster, codec), listener), cluster.keep_formed(), keep_to_plan(cluster)
    )
