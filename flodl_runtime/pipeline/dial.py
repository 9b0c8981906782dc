"""What a node tells the controller about itself."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Collection

from flodl_modules.module_utils.proof import new_nonce

from ..protocol import VERSION, Message, Offer
from .config import StageConfig


def introduce(config: StageConfig, ip: str) -> Message:
    """What the controller checks against its plan. `instance` tells this process from a twin."""
    return {
        "version": VERSION,
        "instance": new_nonce(),
        "cluster": config.cluster,
        "release": config.release,
        "addr": config.addr,
        "host": config.host,
        "ip": ip,
        "port": config.port,
        "signature": config.signature,
        "layers": list(config.layers or ()),
        "precision": config.precision,
        "device": config.device,
        "context": config.context,
        "max_requests": config.max_requests,
    }


def offer(config: StageConfig, holds: tuple[int, int] | None, units: Collection[str]) -> Offer:
    return Offer(
        holds=holds,
        units=frozenset(units),
        fetches=config.fetch_dir is not None,
        max_ram=config.max_ram,
        reserve=config.reserve,
        kv_cache=config.kv_cache,
        gpu_layers=0 if config.device == "cpu" else config.gpu_layers,
        gpu_build=sys.platform == "linux" and not importlib.metadata.version("torch").endswith("+cpu"),
    )
