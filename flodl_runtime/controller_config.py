"""What a controller is told, whatever its workload."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from .settings import Settings


@dataclass(frozen=True)
class CommonConfig:
    cluster: str
    release: str
    bind: str
    port: int
    token: str = field(repr=False)
    state_dir: Path
    stall_timeout: float

    @classmethod
    def parse(cls, settings: Settings) -> CommonConfig:
        return CommonConfig(
            cluster=settings.text("cluster"),
            release=settings.text("release"),
            bind=settings.text("bind"),
            port=settings.count("port", 65535),
            token=settings.token(),
            state_dir=settings.path("state_dir"),
            stall_timeout=settings.seconds("stall_timeout"),
        )
