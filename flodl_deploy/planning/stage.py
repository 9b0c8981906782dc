"""One node's part in a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..config import Node

Range = tuple[int, int]


@dataclass(frozen=True)
class Stage:
    """A plan lists its active stages in pipeline order, and then its standbys."""

    node: Node  # with the precision that the ladder chose
    layers: Range
    ram: int  # upper estimates of its peaks
    vram: int = 0
    gpu_layers: int | None = None  # how many of its first layers go on its first device; None: all
    gpu: str | None = None  # which one of its host
    covers: str | None = None  # the addr of the stage that this standby copies

    @property
    def role(self) -> str:
        return "standby" if self.covers else "active"

    @property
    def bytes(self) -> int:
        return self.ram + self.vram

    def to_json(self) -> dict[str, Any]:
        return {
            "addr": self.node.addr,
            "host": self.node.host,
            "layers": "{}:{}".format(*self.layers),
            "precision": self.node.precision,
            "device": "+".join(self.node.devices),
            "role": self.role,
            "covers": self.covers,
            "bytes": self.bytes,
        }


def service_on(node: Node) -> str:
    return f"node-{node.port}"
