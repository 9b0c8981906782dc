"""Starting the controller."""

from __future__ import annotations

import asyncio

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.port import Port
from flodl_modules.module_utils.model.architecture import Architecture

from ..control import clock
from ..control.listener import own_port
from ..process import log
from ..settings import Settings
from .api import build_app
from .cluster import Cluster
from .config import ControllerConfig
from .gate import Gate
from .handoff import Handoff
from .holding import Holding
from .pending_connections import PendingConnections
from .replan import keep_to_plan
from .scheduler import MAX_WAITING, Scheduler
from .text import Codec


def main(settings: Settings) -> None:
    config = ControllerConfig.parse(settings)
    port = own_port()
    port.open(config.bind, config.port)
    codec = Codec(config.model_dir, config.context)
    arch = settings.section("model").architecture(codec.config)
    if config.chain and config.chain[-1].layers[1] != arch.layers:
        raise settings.wrong("stages", f"nodes that cover the model's {arch.layers} layers")
    clock.run(_serve(config, arch, codec, port))


async def _serve(config: ControllerConfig, arch: Architecture, codec: Codec, port: Port) -> None:
    cluster = Cluster(config, arch)
    place, waiting = join_address(config.bind, config.port), ", ".join(cluster.missing()) or "nodes"
    log.info("The controller of %s listens on %s and waits for %s.", config.cluster, place, waiting)
    scheduler = Scheduler(cluster)
    holding = Holding(cluster, scheduler, PendingConnections(*port.pending))
    gate = Gate(config.token, lambda: cluster.config.api_key_check)
    handoff = Handoff(holding, gate, config.max_requests + MAX_WAITING)
    app = build_app(cluster, scheduler, holding, handoff, gate, codec)
    await asyncio.gather(
        handoff.serve(config, app, port.open(config.bind, config.port)),
        holding.stand_trial(),
        cluster.keep_formed(),
        keep_to_plan(cluster),
    )
