"""Keeping to the plan of the host's active release. A deploy that changes only that restarts nothing here."""

from __future__ import annotations

import asyncio
import contextlib

from flodl_modules.module_utils.base.findings import Refusal

from ..process import log
from ..settings import Settings
from .cluster import Cluster
from .config import ControllerConfig

_LOOK_AGAIN = 0.5


def take_up_plan(cluster: Cluster) -> None:
    if cluster.config.plan_file is None:
        return
    with contextlib.suppress(Refusal):  # a release without this controller is about to stop it
        settings = Settings.read(cluster.config.plan_file)
        if settings.text("release") != cluster.config.release:
            config = ControllerConfig.parse(settings)
            if config.same_process(cluster.config):
                log.info("Taking up the plan of release %s.", config.release)
                cluster.follow(config)


async def keep_to_plan(cluster: Cluster) -> None:
    while True:
        await asyncio.sleep(_LOOK_AGAIN)
        take_up_plan(cluster)
