"""Getting admitted by the controller. No torch here, so that a refusal comes at once."""

from __future__ import annotations

from contextlib import AbstractContextManager

from websockets.sync.client import ClientConnection

from flodl_modules.module_utils.proof import new_nonce

from ..knock import knock
from ..protocol import VERSION, Message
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
        "layers": list(config.layers),
        "precision": config.precision,
        "device": config.device,
        "context": config.context,
        "max_requests": config.max_requests,
        "seed": config.seed,
    }


def admitted(config: StageConfig, node: Message) -> AbstractContextManager[ClientConnection]:
    return knock(config.controller, config.token, node)
